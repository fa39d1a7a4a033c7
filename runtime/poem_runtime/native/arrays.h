/* Reading clouds from NumPy's .npy files and from raw float32 .bin files. */
#pragma once

#include "poem_model.h"
#include "text.h"

enum { MAX_COLUMNS = 64 };

/* (clouds, points, columns) in row-major order. */
typedef struct {
    char *data;
    int32_t clouds, points, columns, item_size;
    char *mapping;
    size_t mapped;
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

/* Put a table that was saved in Fortran order, or with big-endian numbers, into native form. */
static void rearrange(array *file, bool by_column, bool big_endian) {
    size_t rows = (size_t)file->clouds * file->points, columns = file->columns, item = file->item_size;
    char *copy = allocate(rows * columns * item);
    for (size_t at = 0; at < rows * columns; at++) {
        const char *source = file->data + item * (by_column ? at % columns * rows + at / columns : at);
        for (size_t byte = 0; byte < item; byte++) copy[at * item + byte] = source[big_endian ? item - 1 - byte : byte];
    }
    close_array(file);
    file->data = file->mapping = copy;
    file->mapped = rows * columns * item;
}

static const char *parse_npy(array *file) {
    static const char cut_short[] = "the file is cut short",
                      wrong_shape[] = "expected an array of shape (points, columns)";
    const unsigned char *bytes = (unsigned char *)file->mapping;
    if (file->mapped < 12) return cut_short;
    size_t start = bytes[6] == 1 ? 10 : 12, end = start + bytes[8] + 256 * bytes[9];
    if (end > file->mapped) return cut_short;
    char *header = file->mapping + start;
    file->mapping[end - 1] = 0;

    file->item_size = after(header, "'<f4'") || after(header, "'>f4'") ? 4 : 0;
    file->item_size += after(header, "'<f8'") || after(header, "'>f8'") ? 8 : 0;
    if (!file->item_size || after(header, "[(")) return "expected an array of float32 or float64";
    const char *shape = after(after(header, "'shape'"), "(");
    int32_t sizes[4], rank = 0;
    while (shape && rank < 4 && (sizes[rank] = read_number(&shape)) >= 0) rank++, shape += *shape == ',';
    if (rank != 2 && rank != 3) return wrong_shape;
    file->clouds = rank == 3 ? sizes[0] : 1, file->points = sizes[rank - 2], file->columns = sizes[rank - 1];
    double size = (double)file->clouds * file->points * file->columns * file->item_size;
    if (!size) return "the array is empty";
    if (size > file->mapped - end) return cut_short;

    file->data = file->mapping + end;
    bool by_column = after(header, "'fortran_order': True"), big_endian = after(header, "'>f");
    if (file->clouds == 1 && file->columns > MAX_COLUMNS && file->points >= 3 && file->points <= MAX_COLUMNS &&
        file->columns != POEM_MODEL_INPUT_CHANNELS) {
        /* Channels first. */
        file->points = sizes[rank - 1], file->columns = sizes[rank - 2];
        by_column = !by_column;
    }
    if (by_column && file->clouds > 1) return "a batch must be saved in C order";
    if (by_column || big_endian || end % 8) rearrange(file, by_column, big_endian);
    return NULL;
}

/* KITTI's 4 floats end in a reflectance and nuScenes' 5 in a beam's number. Gives 0 for a file that is neither. */
static int32_t usual_columns(const array *file) {
    const float *values = (float *)file->mapping;
    bool beams = file->mapped % 20 == 0, fractions = false, reflectances = true;
    for (size_t at = 0; at < MIN(file->mapped / sizeof(float), 20000); at++) {
        bool whole = __builtin_fabsf(values[at]) < 1e9f && values[at] == (int32_t)values[at];
        fractions |= !whole;
        if (at % 5 == 4) beams &= whole && values[at] >= 0 && values[at] <= 255;
        if (at % 4 == 3) reflectances &= !(values[at] < 0);
        if (__builtin_isfinite(values[at]) && __builtin_fabsf(values[at]) > 1e12f) return 0;
    }
    return beams && fractions ? 5 : reflectances ? 4 : 0;
}

static const char *parse_bin(array *file, int32_t columns) {
    if (!columns && !(columns = usual_columns(file))) return "not float32 x, y, z and reflectance; give --columns";
    size_t point_size = columns * sizeof(float);
    if (file->mapped % point_size) return "its size is not a whole number of points; give --columns";
    if (file->mapped / point_size > INT32_MAX) return "it has too many points";
    *file = (array){file->mapping, 1, file->mapped / point_size, columns, sizeof(float), file->mapping, file->mapped};
    return NULL;
}

/* Returns what is wrong with the file, or NULL. Either way the caller closes it. */
static const char *open_array(const char *path, int32_t bin_columns, array *file) {
    const char *suffix = path, *problem;
    for (const char *at = path; *at; at++)
        if (*at == '.') suffix = at;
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
    if (file.item_size != sizeof(float)) FAIL("%s: expected float32, found float64", path);
    return file;
}

static const float *cloud_at(const array *file, int32_t index) {
    return (float *)file->data + (size_t)index * file->points * file->columns;
}

static uint64_t output_size(int32_t points) {
    return (uint64_t)(POEM_MODEL_OUTPUT_ROWS ? POEM_MODEL_OUTPUT_ROWS : points) * POEM_MODEL_OUTPUT_CHANNELS *
           sizeof(float);
}
