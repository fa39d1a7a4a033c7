/* `poem-run run`. */
#pragma once

#include "arrays.h"
#include "options.h"

enum { LOGIT_ROWS = POEM_MODEL_OUTPUT_ROWS ? POEM_MODEL_OUTPUT_ROWS : POEM_MODEL_POINTS };

/* A label with no name goes by its number. */
static void say_label(int32_t label, bool json) {
    const char *name = poem_model_label(label);
    name ? say(json ? "%j" : "%s", name) : say("%d", label);
}

static void print_class(const char *path, int32_t label, const float *logits, bool json) {
    say(json ? "{\"file\": %j, \"label\": " : "%s: ", path), say_label(label, json);
    for (int32_t at = 0; json && at < POEM_MODEL_OUTPUT_CHANNELS; at++)
        say("%s%g", at ? ", " : ", \"logits\": [", logits[at]);
    say(json ? "]}" : "\n");
}

static void print_labels(const char *path, const int32_t *labels, int32_t count) {
    say("{\"file\": %j, \"labels\": [", path);
    for (int32_t at = 0; at < count; at++) say(at ? ", %d" : "%d", labels[at]);
    say("]}");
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

/* Print one file's result, after `separator`. Returns what went wrong, or NULL. */
static const char *label_file(poem_model_context *context, const options *given, const char *path, const array *file,
                              const char *separator) {
    static float logits[LOGIT_ROWS * POEM_MODEL_OUTPUT_CHANNELS];
    if (file->clouds != 1) return "expected one cloud, found a batch";
    if (file->columns < POEM_MODEL_INPUT_CHANNELS || (POEM_MODEL_INPUT_CHANNELS > 4 && file->columns > POEM_MODEL_INPUT_CHANNELS))
        return "its columns are not the x, y, z and further channels that the model takes";
    poem_model_cloud cloud = {file->data, file->points, file->item_size == 8, file->columns * file->item_size, given->up};
    int32_t count = POEM_MODEL_OUTPUT_ROWS ? POEM_MODEL_OUTPUT_ROWS : file->points;
    int32_t *labels = allocate((uint64_t)count * sizeof *labels);
    int status = poem_model_predict(context, &cloud, category_of(given), labels, logits);
    if (!status) {
        say("%s", separator);
        if (POEM_MODEL_OUTPUT_ROWS == 1) print_class(path, labels[0], logits, given->json);
        else (given->json ? print_labels : print_counts)(path, labels, count);
    }
    unmap(labels, count * sizeof *labels);
    return status ? poem_model_error(status) : NULL;
}

/* A bad file is reported and the rest still run. */
static int label_files(const options *given) {
    if (!given->file_count) FAIL("run needs at least one cloud");
    category_of(given);
    poem_model_context *context = open_context(POEM_MODEL_POINTS, given->threads);
    int32_t done = 0;
    if (given->json) say("[");
    for (int32_t index = 0; index < given->file_count; index++) {
        array file;
        const char *path = given->files[index], *problem = open_array(path, given->columns, &file);
        if (!problem) problem = label_file(context, given, path, &file, given->json && done ? ",\n " : "");
        problem ? complain("%s: %s", path, problem) : (void)done++;
        close_array(&file);
    }
    if (given->json) say("]\n");
    return done < given->file_count;
}
