/* Reading clouds from NumPy's .npy files and from raw float32 .bin files. */
#pragma once

#include "poem_model.h"
#include "text.h"

enum { MAX_COLUMNS = 64 };

/* (clouds, points, columns). */
typedef struct {
    char *data;
    int32_t clouds, points, columns, item_size;
    char *mapping;
    size_t mapped;
    int32_t type;
    bool by_column, is_bin;
} array;

static const char *map_file(const char *path, array *file) {
    enum { SEEK_END = 2, ENOENT = 2 };
    long descriptor = open_file(path);
    if (descriptor < 0) return descriptor == -ENOENT ? "no such file" : "cannot be opened";
    long size = system_call(SYS_LSEEK, descriptor, 0, SEEK_END, 0, 0);
    if (size > 0 && (file->mapping = map(size, descriptor))) file->mapped = size;
    close_file(descriptor);
    return !size ? "the file is empty" : file->mapping ? NULL : "not a readable file";
}

static void close_array(array *file) {
    if (file->mapped) unmap(file->mapping, file->mapped);
}

static const char *parse_npy(array *file) {
    static const char cut_short[] = "the file is cut short", types[][3] = {"i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"};
    const unsigned char *bytes = (unsigned char *)file->mapping;
    if (file->mapped < 12) return cut_short;
    size_t start = bytes[6] == 1 ? 10 : 12, end = start + bytes[8] + 256 * bytes[9];
    if (end > file->mapped) return cut_short;
    char *header = file->mapping + start;
    file->mapping[end - 1] = 0;

    const char *type = after(header, "'descr': '"), *shape = after(after(header, "'shape'"), "(");
    for (int32_t at = 0; type && *type && at < COUNT_OF(types); at++)
        if (type[1] == types[at][0] && type[2] == types[at][1]) file->type = at + 1, file->item_size = type[2] - '0';
    if (!file->type) return "expected an array of float32, float64 or integers of up to 32 bits";
    int32_t sizes[4], rank = 0;
    while (shape && rank < 4 && (sizes[rank] = read_number(&shape)) >= 0) rank++, shape += *shape == ',';
    if (rank != 2 && rank != 3) return "expected an array of shape (points, columns)";
    file->clouds = rank == 3 ? sizes[0] : 1, file->points = sizes[rank - 2], file->columns = sizes[rank - 1];
    double size = (double)file->clouds * file->points * file->columns * file->item_size;
    if (!size) return "the array is empty";
    if (size > file->mapped - end) return cut_short;

    file->data = file->mapping + end, file->by_column = after(header, "'fortran_order': True");
    for (char *item = file->data, kept; *type == '>' && item < file->data + (size_t)size; item += file->item_size)
        for (char *low = item, *high = item + file->item_size - 1; low < high; low++, high--)
            kept = *low, *low = *high, *high = kept;
    return NULL;
}

static bool is_whole(double value) { return __builtin_fabs(value) >= INT32_MAX || value == (int32_t)value; }

/* nuScenes' 5 floats end in a beam's number. KITTI's 4 end in a reflectance, beyond whose range many of the second must
 * lie, since other widths read in fours mix both alike. Gives 0 for a file that is not plainly either. */
static int32_t usual_columns(const array *file) {
    const float *values = (float *)file->mapping;
    size_t count = MIN(file->mapped / sizeof(float), 1 << 20), ys = 0, apart = 0;
    bool beams = file->mapped % 20 == 0, fractions = false;
    float low = __builtin_inff(), high = 0;
    for (size_t at = 0; at < count; at++) {
        fractions |= !is_whole(values[at]);
        if (at % 5 == 4) beams &= is_whole(values[at]) && values[at] >= 0 && values[at] <= 255;
        if (at % 4 == 3) low = MIN(values[at], low), high = MAX(values[at], high);
        if (__builtin_isfinite(values[at]) && __builtin_fabsf(values[at]) > 1e12f) return 0;
    }
    for (size_t at = 1; at < count; at += 4)
        if (values[at] < 0 || values[at] > 0) ys++, apart += values[at] < low || values[at] > high;
    return beams && fractions ? 5 : low >= 0 && apart >= 12 && 4 * apart >= ys ? 4 : 0;
}

static const char *parse_bin(array *file, int32_t columns) {
    if (!columns && !(columns = usual_columns(file))) return "not plainly x, y, z and reflectance; give --columns";
    size_t point_size = columns * sizeof(float);
    if (file->mapped % point_size) return "its size is not a whole number of points; give --columns";
    if (file->mapped / point_size > INT32_MAX) return "it has too many points";
    file->data = file->mapping, file->clouds = 1, file->points = file->mapped / point_size, file->columns = columns;
    file->item_size = sizeof(float), file->type = POEM_MODEL_FLOAT32, file->is_bin = true;
    return NULL;
}

/* Returns what is wrong with the file, or NULL. Either way the caller closes it. */
static const char *open_array(const char *path, int32_t bin_columns, array *file) {
    const char *suffix = path, *long_suffix = path, *problem;
    for (const char *at = path; *at; at++)
        if (*at == '.') long_suffix = suffix, suffix = at;
    if (!bin_columns && same_letters(long_suffix, ".pcd.bin")) bin_columns = 5;
    *file = (array){0};
    if ((problem = map_file(path, file))) return problem;
    char magic[7] = {0};
    __builtin_memcpy(magic, file->mapping, MIN(file->mapped, 6));
    if (same_text(magic, "\x93NUMPY")) return parse_npy(file);
    return same_letters(suffix, ".bin") ? parse_bin(file, bin_columns) : "not a .npy or .bin file";
}

/* Clouds exactly as the network takes them. */
static array network_input(const char *path) {
    array file;
    const char *problem = open_array(path, POEM_MODEL_INPUT_CHANNELS, &file);
    if (problem) FAIL("%s: %s", path, problem);
    if (file.columns != POEM_MODEL_INPUT_CHANNELS)
        FAIL("%s: expected %d numbers for each point, found %d", path, POEM_MODEL_INPUT_CHANNELS, file.columns);
    if (file.type != POEM_MODEL_FLOAT32 || file.by_column) FAIL("%s: expected float32 in C order", path);
    return file;
}

static const float *cloud_at(const array *file, int32_t index) {
    return (float *)file->data + (size_t)index * file->points * file->columns;
}

static uint64_t output_size(int32_t points) {
    return (uint64_t)(POEM_MODEL_OUTPUT_ROWS ? POEM_MODEL_OUTPUT_ROWS : points) * POEM_MODEL_OUTPUT_CHANNELS *
           sizeof(float);
}
