/* `poem-run run`. */
#pragma once

#include "arrays.h"
#include "facts.h"
#include "options.h"

enum { WIDTH = POEM_MODEL_INPUT_CHANNELS, CLASS_LOGITS = POEM_MODEL_OUTPUT_ROWS * POEM_MODEL_OUTPUT_CHANNELS };

/* A label with no name goes by its number. */
static void say_label(int32_t label, bool json) {
    const char *name = poem_model_label(label);
    name ? say(json ? "%j" : "%s", name) : say(json ? "\"%d\"" : "%d", label);
}

static void print_json(const poem_model_result *result, const int32_t *labels, int32_t count, const float *logits) {
    say("\"dropped\": %d, \"confidence\": %g, \"unknown\": %b, ", result->dropped, result->confidence, result->unknown);
    if (CLASS_LOGITS > 0) say("\"index\": %d, \"label\": ", *labels), say_label(*labels, true);
    for (int32_t at = 0; at < CLASS_LOGITS; at++) say("%s%g", at ? ", " : ", \"logits\": [", logits[at]);
    for (int32_t at = 0; CLASS_LOGITS == 0 && at < count; at++) say("%s%d", at ? ", " : "\"labels\": [", labels[at]);
    say("]");
}

static void print_line(const char *path, bool unknown, const int32_t *labels, int32_t count) {
    say(unknown ? "%s: unknown (best guess: " : "%s: ", path);
    if (CLASS_LOGITS > 0) say_label(*labels, false);
    for (int32_t label = 0, next, shown = 0; CLASS_LOGITS == 0 && label < INT32_MAX; label = next) {
        int32_t found = 0;
        next = INT32_MAX;
        for (int32_t at = 0; at < count; at++)
            found += labels[at] == label, next = labels[at] > label ? MIN(next, labels[at]) : next;
        if (found) say(shown++ ? ", " : ""), say_label(label, false), say(" %d", found);
    }
    say(unknown ? ")\n" : "\n");
}

/* For floats alone. */
static double value_at(const array *file, size_t row, size_t column) {
    size_t at = file->by_column ? column * file->points + row : row * file->columns + column;
    return file->type == POEM_MODEL_FLOAT64 ? ((double *)file->data)[at] : ((float *)file->data)[at];
}

/* Whether three columns hold mostly unit vectors. */
static bool are_normals(const array *file, int32_t first) {
    int32_t votes = 0;
    for (int32_t row = 0; row < file->points; row += file->points / 1000 + 1) {
        double squared = 0;
        for (int32_t at = first; at < first + 3; at++) squared += value_at(file, row, at) * value_at(file, row, at);
        if (squared > 0) votes += __builtin_fabs(squared - 1) < 0.05 ? 1 : -1;
    }
    return votes > 0;
}

/* Turn a table whose points are its columns. `poem run` weighs the doubtful tables; here they need --columns. */
static const char *settle_columns(array *file, int32_t given) {
    int32_t rows = file->points, width = file->columns;
    if (file->clouds != 1) return "expected one cloud, found a batch or a grid; save a grid as (points, columns)";
    if (!file->is_bin && given != width && rows >= 3 && rows <= MAX_COLUMNS &&
        (given == rows || width > MAX_COLUMNS || (rows == 3 && width > 16)))
        file->points = width, file->columns = rows, file->by_column = !file->by_column;
    else if (!given && rows < width && width > 6) return "its points may be rows or columns; give --columns";
    bool has_beams = file->is_bin && file->columns == 5 && WIDTH == 4;
    if (file->columns < WIDTH || file->columns > (WIDTH == 3 || has_beams ? MAX_COLUMNS : WIDTH))
        return "its columns are not the x, y, z and further channels that the model takes";
    if (file->columns == 3 || (file->is_bin && file->columns < 6)) return NULL;

    bool floats = file->type >= POEM_MODEL_FLOAT32, whole = true, rising = true;
    for (int32_t first = 3; floats && NAMES_CHANNELS && first + 3 <= WIDTH; first++)
        if (first != NORMALS_AT && are_normals(file, first) && !(NORMALS_AT && are_normals(file, NORMALS_AT)))
            return "its normals are not in the columns where the model takes them";
    for (int32_t row = 0; floats && row < MIN(file->points, 1 << 14); row++) {
        double x = value_at(file, row, 0);
        whole &= __builtin_isnan(x) || is_whole(x), rising &= !row || !(x < value_at(file, row - 1, 0));
    }
    return !given && (whole || rising || are_normals(file, 0)) ? "its first column may not be x; if it is, give --columns"
                                                               : NULL;
}

/* Print one file's result, or return what went wrong. */
static const char *label_file(const options *given, const char *path, const array *file) {
    poem_model_context *context;
    int status = poem_model_open(&context, POEM_MODEL_SCENE ? file->points : 1, given->threads, NULL, 0);
    static float logits[MAX(CLASS_LOGITS, 1)];
    size_t size = file->item_size, between_columns = file->by_column ? size * file->points : size;
    poem_model_field fields[WIDTH];
    for (int32_t at = 0; at < WIDTH; at++) fields[at] = (poem_model_field){at * between_columns, file->type};
    poem_model_cloud cloud = {file->data, file->points, .stride = file->by_column ? size : size * file->columns,
                              .up = given->up, .raw_channels = 1, .fields = fields};
    int32_t *labels = allocate((uint64_t)file->points * sizeof *labels);
    status = status ?: poem_model_predict(context, &cloud, category_of(given), labels, CLASS_LOGITS > 0 ? logits : NULL);
    const poem_model_result *result = poem_model_last_result(context);
    if (!status && given->json) print_json(result, labels, file->points, logits);
    else if (!status) print_line(path, result->unknown, labels, file->points);
    unmap(labels, file->points * sizeof *labels), poem_model_close(context);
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
        problem = problem ?: settle_columns(&file, given->columns) ?: label_file(given, path, &file);
        if (given->json) say(problem ? "\"error\": %j}" : "}", problem);
        if (problem) complain("%s: %s", path, problem), failed = true;
        close_array(&file);
    }
    if (given->json) say("]\n");
    return failed;
}
