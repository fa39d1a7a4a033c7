/* `poem-run run`. */
#pragma once

#include "arrays.h"
#include "options.h"

enum { WIDTH = POEM_MODEL_INPUT_CHANNELS, CLASS_LOGITS = POEM_MODEL_OUTPUT_ROWS * POEM_MODEL_OUTPUT_CHANNELS };

/* A label with no name goes by its number. */
static void say_label(int32_t label, bool json) {
    const char *name = poem_model_label(label);
    name ? say(json ? "%j" : "%s", name) : say(json ? "\"%d\"" : "%d", label);
}

static void print_class(const char *path, int32_t label, const float *logits, bool json) {
    json ? say("\"index\": %d, \"label\": ", label) : say("%s: ", path);
    say_label(label, json);
    for (int32_t at = 0; json && at < CLASS_LOGITS; at++) say("%s%g", at ? ", " : ", \"logits\": [", logits[at]);
    say(json ? "]" : "\n");
}

/* As in `poem run`, a file's points are its finite ones. */
static void print_labels(const array *file, const int32_t *labels) {
    say("\"labels\": [");
    for (int32_t row = 0, shown = 0; row < file->points; row++) {
        size_t first = (size_t)row * file->columns;
        bool finite = true;
        for (size_t at = first; at < first + 3; at++)
            finite &= __builtin_isfinite(file->item_size == 8 ? ((double *)file->data)[at] : ((float *)file->data)[at]);
        if (finite) say(shown++ ? ", %d" : "%d", labels[row]);
    }
    say("]");
}

static void print_counts(const char *path, const int32_t *labels, int32_t count) {
    int32_t counts[POEM_MODEL_OUTPUT_CHANNELS] = {0};
    for (int32_t at = 0; at < count; at++)
        if (labels[at] >= 0) counts[labels[at]]++;
    say("%s", path);
    for (int32_t label = 0, shown = 0; label < POEM_MODEL_OUTPUT_CHANNELS; label++)
        if (counts[label]) say(shown++ ? ", " : ": "), say_label(label, false), say(" %d", counts[label]);
    say("\n");
}

/* Print one file's result, or return what went wrong. */
static const char *label_file(const options *given, const char *path, const array *file) {
    static float logits[MAX(CLASS_LOGITS, 1)];
    if (file->clouds != 1) return "expected one cloud, found a batch";
    if (file->columns < WIDTH || (WIDTH > 3 && file->columns > WIDTH + (WIDTH == 4)))
        return "its columns are not the x, y, z and further channels that the model takes";
    poem_model_cloud cloud = {
        file->data, file->points, file->item_size == 8, file->columns * file->item_size, given->up, 1};
    int32_t capacity = POEM_MODEL_RESAMPLES ? 1 : MIN(file->points, POEM_MODEL_MAX_POINTS);
    poem_model_context *context = open_context(capacity, given->threads);
    int32_t *labels = allocate((uint64_t)file->points * sizeof *labels);
    int status = poem_model_predict(context, &cloud, category_of(given), labels, CLASS_LOGITS > 0 ? logits : NULL);
    if (!status && CLASS_LOGITS > 0) print_class(path, *labels, logits, given->json);
    if (!status && CLASS_LOGITS == 0)
        given->json ? print_labels(file, labels) : print_counts(path, labels, file->points);
    unmap(labels, file->points * sizeof *labels);
    poem_model_close(context);
    return status ? poem_model_error(status) : NULL;
}

/* A bad file is reported and the rest still run. */
static int label_files(const options *given) {
    if (!given->file_count) FAIL("run needs at least one cloud");
    category_of(given);
    bool failed = false;
    for (int32_t index = 0; index < given->file_count; index++) {
        array file;
        const char *path = given->files[index], *problem = open_array(path, given->columns, &file);
        if (given->json) say("%s{\"file\": %j, ", index ? ",\n " : "[", path);
        if (!problem) problem = label_file(given, path, &file);
        if (given->json) say(problem ? "\"error\": %j}" : "}", problem);
        if (problem) complain("%s: %s", path, problem), failed = true;
        close_array(&file);
    }
    if (given->json) say("]\n");
    return failed;
}
