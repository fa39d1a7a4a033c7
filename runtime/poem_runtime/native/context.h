/* A context and its place in the workspace. */
#pragma once

#include "poem_model.h"
#include "pool.h"

struct poem_model_context {
    const struct variant *variant;
    pool workers;
    int32_t max_points;
    uint8_t *arena;
    float *staged_points, *staged_output; /* for the self-test and for prediction */
    uint8_t *scratch;                     /* the input pipeline's */
    poem_model_result result;
    poem_model_observer *observer;
    void *user;
    size_t mapped; /* bytes to unmap; 0 if the caller owns the workspace */
};
