/* Prediction, step for step as in poem_runtime's sampling.py, preprocess.py and predict.py. Part of model.c. */
#include "frames.h"

enum { WIDTH = POEM_MODEL_INPUT_CHANNELS };

/* A scan, and what a first pass has found out about it. */
typedef struct {
    poem_model_cloud cloud;
    bool zeros_are_missing;
    int32_t usable;
    double brightest;
} scan;

static double number(const scan *from, int32_t row, int32_t column) {
    const char *point = (const char *)from->cloud.points + row * from->cloud.stride;
    return from->cloud.doubles ? ((const double *)point)[column] : ((const float *)point)[column];
}

static double finite_or_zero(double value) { return __builtin_isfinite(value) ? value : 0; }

/* Read a point's coordinates, and say whether it is usable. */
static bool read_point(const scan *from, int32_t row, double xyz[3]) {
    bool finite = true, zero = true;
    for (int axis = 0; axis < 3; axis++) {
        xyz[axis] = number(from, row, axis);
        finite &= __builtin_isfinite(xyz[axis]), zero &= xyz[axis] == 0;
    }
    return finite && !(zero && from->zeros_are_missing);
}

static scan survey(const poem_model_cloud *cloud) {
    scan found = {.cloud = *cloud};
    if (!cloud->stride) found.cloud.stride = WIDTH * (cloud->doubles ? sizeof(double) : sizeof(float));
    double xyz[3], low[3] = {0}, high[3] = {0}, side = 0, gap = 0;
    int32_t zeros = 0, others = 0;
    for (int32_t row = 0; row < cloud->count; row++) {
        if (!read_point(&found, row, xyz)) continue;
        for (int at = 0; COLORS_AT && at < 3; at++)
            found.brightest = MAX(found.brightest, finite_or_zero(number(&found, row, COLORS_AT + at)));
        if (!xyz[0] && !xyz[1] && !xyz[2]) {
            zeros++;
            continue;
        }
        for (int axis = 0; axis < 3; axis++) {
            low[axis] = others ? MIN(low[axis], xyz[axis]) : xyz[axis];
            high[axis] = others ? MAX(high[axis], xyz[axis]) : xyz[axis];
        }
        others++;
    }
    for (int axis = 0; axis < 3; axis++)
        side = MAX(side, high[axis] - low[axis]), gap = MAX(gap, MAX(low[axis], -high[axis]));
    found.zeros_are_missing = others && ((zeros > 1 && 100.0 * zeros > zeros + others) || (gap > side && side > 0));
    found.usable = others + (found.zeros_are_missing ? 0 : zeros);
    return found;
}

static int32_t golden_stride(int32_t count) {
    for (int32_t stride = count / 1000 * 618 + count % 1000 * 618 / 1000;; stride++) {
        int32_t a = stride, b = count;
        for (int32_t rest; b; a = b, b = rest) rest = a % b;
        if (a == 1) return stride;
    }
}

static uint32_t hash(uint32_t value) {
    value++;
    for (int round = 0; round < 2; round++) value *= 0x9E3779B1, value ^= value >> 15;
    return value;
}

/* One point from each of `runs` equal runs of the usable points, visited by a golden-ratio stride. */
static void resample(const scan *from, sample *into) {
    int32_t runs = MIN(from->usable, into->count), *row_of_run = into->labels, row = -1, rank = -1;
    double xyz[3];
    for (int32_t run = 0, first = 0, remainder = 0; run < runs; run++) {
        remainder += from->usable % runs;
        int32_t length = from->usable / runs + remainder / runs, wanted = first + hash(run) % length;
        while (rank < wanted) rank += read_point(from, ++row, xyz);
        row_of_run[run] = row;
        first += length, remainder %= runs;
    }
    int32_t stride = from->usable == into->count ? 1 : golden_stride(runs);
    for (int32_t slot = 0, run = 0; slot < into->count; slot++, run = (run + stride) % runs) {
        into->rows[slot] = row_of_run[run];
        read_point(from, row_of_run[run], into->xyz[slot]);
    }
}

/* The channels after x, y and z. Raw colours go through bytes to 0..1, and raw intensity is divided by its largest
 * size. */
static void copy_channels(const scan *from, const sample *sampled, float (*points)[WIDTH]) {
    double to_bytes = from->brightest <= 1 ? 255 : from->brightest <= 255 ? 1 : 255.0 / 65535, strongest = 0;
    for (int32_t slot = 0; INTENSITY_AT && slot < sampled->count; slot++)
        strongest = MAX(strongest, __builtin_fabs(finite_or_zero(number(from, sampled->rows[slot], INTENSITY_AT))));
    for (int32_t slot = 0; slot < sampled->count; slot++)
        for (int32_t column = 3; column < WIDTH; column++) {
            double value = finite_or_zero(number(from, sampled->rows[slot], column));
            if (from->cloud.raw_channels && column == INTENSITY_AT && strongest) value /= strongest;
            if (from->cloud.raw_channels && COLORS_AT && column >= COLORS_AT && column < COLORS_AT + 3)
                value = (int32_t)MIN(MAX(value * to_bytes + 0.5, 0), 255) / 255.0;
            points[slot][column] = value;
        }
}

/* Put the mean at the origin and the farthest point at radius 1. Returns false if the radius overflows. */
static bool to_unit_sphere(sample *sampled) {
    double (*xyz)[3] = sampled->xyz;
    double first[3] = {xyz[0][0], xyz[0][1], xyz[0][2]}, sum[3] = {0}, radius = 0;
    for (int32_t slot = 0; slot < sampled->count; slot++)
        for (int axis = 0; axis < 3; axis++) sum[axis] += xyz[slot][axis] -= first[axis];
    for (int32_t slot = 0; slot < sampled->count; slot++) {
        double *p = xyz[slot];
        for (int axis = 0; axis < 3; axis++) p[axis] -= sum[axis] / sampled->count;
        double length = __builtin_sqrt(p[0] * p[0] + p[1] * p[1] + p[2] * p[2]);
        if (!__builtin_isfinite(length)) return false;
        radius = MAX(radius, length);
    }
    for (int32_t slot = 0; radius && slot < sampled->count; slot++)
        for (int axis = 0; axis < 3; axis++) xyz[slot][axis] /= radius;
    return true;
}

static void turn(float (*points)[WIDTH], int32_t count, const double matrix[3][3]) {
    for (int32_t slot = 0; slot < count; slot++)
        for (int vector = 0; vector < (NORMALS_AT ? 2 : 1); vector++) {
            float *p = &points[slot][vector * NORMALS_AT], x = p[0], y = p[1], z = p[2];
            for (int axis = 0; axis < 3; axis++)
                p[axis] = x * matrix[0][axis] + y * matrix[1][axis] + z * matrix[2][axis];
        }
}

static double squared_distance(const double a[3], const double b[3]) {
    double dx = a[0] - b[0], dy = a[1] - b[1], dz = a[2] - b[2];
    return dx * dx + dy * dy + dz * dz;
}

/* Order the sampled points along their longest axis, and return that axis. */
static int sort_sample(sample *sampled) {
    double spread[3] = {0};
    int axis = 0;
    for (int32_t slot = 0; slot < sampled->count; slot++)
        for (int at = 0; at < 3; at++) spread[at] += __builtin_fabs(sampled->xyz[slot][at] - sampled->xyz[0][at]);
    for (int at = 1; at < 3; at++) axis = spread[at] > spread[axis] ? at : axis;
    for (int32_t slot = 0; slot < sampled->count; slot++)
        sampled->order[slot] = (keyed){sampled->xyz[slot][axis], slot};
    sort(sampled->order, sampled->count);
    return axis;
}

/* The nearest slot, and of equals the lowest. The search spreads both ways until the gap on the axis alone is too big.
 */
static int32_t nearest_slot(const sample *sampled, int axis, const double xyz[3]) {
    int32_t start = 0, best = 0;
    for (int32_t end = sampled->count; start < end;) {
        int32_t middle = (start + end) / 2;
        if (sampled->order[middle].key < xyz[axis]) start = middle + 1;
        else end = middle;
    }
    double least = __builtin_inf();
    for (int32_t up = start, down = start - 1; up < sampled->count || down >= 0;) {
        bool upward = down < 0 || (up < sampled->count &&
                                   sampled->order[up].key - xyz[axis] < xyz[axis] - sampled->order[down].key);
        keyed next = sampled->order[upward ? up++ : down--];
        if ((next.key - xyz[axis]) * (next.key - xyz[axis]) > least) break;
        double distance = squared_distance(xyz, sampled->xyz[next.index]);
        if (distance < least || (distance == least && next.index < best)) least = distance, best = next.index;
    }
    return best;
}

static void to_frame(float (*points)[WIDTH], sample *sampled) {
    enum { PLACES = COUNT_OF(poem_model_frame_places) / 3 };
    const float (*places)[3] = (const void *)poem_model_frame_places;
    float distances[PLACES];
    double axes[3][3];
    for (int32_t slot = 0; slot < sampled->count; slot++)
        for (int axis = 0; axis < 3; axis++) sampled->xyz[slot][axis] = points[slot][axis];
    to_unit_sphere(sampled);
    int axis = sort_sample(sampled);
    for (int32_t at = 0; at < PLACES; at++) {
        double place[3] = {places[at][0], places[at][1], places[at][2]};
        distances[at] = __builtin_sqrt(squared_distance(place, sampled->xyz[nearest_slot(sampled, axis, place)]));
    }
    (same_text(FRAME, "svd") ? svd_frame : moment_frame)(places, distances, PLACES, axes);
    turn(points, sampled->count, axes);
}

static int prepare(const scan *from, sample *sampled, float (*points)[WIDTH]) {
    int32_t up = 0;
    while (from->cloud.up && up < COUNT_OF(UPRIGHT) && !same_text(from->cloud.up, UPRIGHT[up].axis)) up++;
    if (up == COUNT_OF(UPRIGHT)) return POEM_MODEL_BAD_ARGUMENT;
    resample(from, sampled);
    copy_channels(from, sampled, points);
    if (UNIT_SPHERE && !to_unit_sphere(sampled)) return POEM_MODEL_NOT_FINITE;
    for (int32_t slot = 0; slot < sampled->count; slot++)
        for (int axis = 0; axis < 3; axis++) points[slot][axis] = sampled->xyz[slot][axis];
    if (!all_finite(*points, (size_t)sampled->count * WIDTH)) return POEM_MODEL_NOT_FINITE;
    if (from->cloud.up) turn(points, sampled->count, UPRIGHT[up].matrix);
    if (!same_text(FRAME, "none")) to_frame(points, sampled);
    return POEM_MODEL_OK;
}

static int32_t best_label(const float *logits, int32_t first, int32_t end) {
    int32_t best = first;
    for (int32_t at = first; at < end; at++)
        if (logits[at] > logits[best]) best = at;
    return best;
}

/* A sampled point takes the best of the category's own parts, and any other point the label of the nearest of those. */
static void label_points(const scan *from, sample *sampled, const float *logits, int32_t category, int32_t *labels) {
    bool has_parts = COUNT_OF(PART_OFFSETS) > 1;
    int32_t first = has_parts ? PART_OFFSETS[category] : 0;
    int32_t end = has_parts ? PART_OFFSETS[category + 1] : POEM_MODEL_OUTPUT_CHANNELS;
    for (int32_t slot = 0; slot < sampled->count; slot++) {
        sampled->labels[slot] = best_label(logits + (size_t)slot * POEM_MODEL_OUTPUT_CHANNELS, first, end);
        read_point(from, sampled->rows[slot], sampled->xyz[slot]);
    }
    bool searches = from->usable > sampled->count;
    int axis = searches ? sort_sample(sampled) : 0;
    double xyz[3];
    for (int32_t row = 0; row < from->cloud.count; row++)
        labels[row] = searches && read_point(from, row, xyz) ? sampled->labels[nearest_slot(sampled, axis, xyz)] : -1;
    for (int32_t slot = sampled->count; slot--;) labels[sampled->rows[slot]] = sampled->labels[slot];
}

int poem_model_predict(poem_model_context *context, const poem_model_cloud *cloud, int32_t category, int32_t *labels,
                       float *logits) {
    if (!context || !cloud || !cloud->points || !labels || WIDTH < 3) return POEM_MODEL_BAD_ARGUMENT;
    if (bad_category(category)) return POEM_MODEL_BAD_CATEGORY;
    scan from = survey(cloud);
    sample *sampled = &context->sampled;
    sampled->count = POEM_MODEL_RESAMPLES || from.usable > POEM_MODEL_MAX_POINTS ? POEM_MODEL_POINTS : from.usable;
    if (!from.usable || sampled->count > MIN(MAX(context->max_points, POEM_MODEL_POINTS), POEM_MODEL_MAX_POINTS))
        return POEM_MODEL_BAD_COUNT;
    int status = prepare(&from, sampled, (void *)context->staged_points);
    if (status) return status;
    if (!logits) logits = context->staged_output;
    run_stages(context, context->staged_points, sampled->count, category, logits);
    if (POEM_MODEL_OUTPUT_ROWS) *labels = best_label(logits, 0, POEM_MODEL_OUTPUT_ROWS * POEM_MODEL_OUTPUT_CHANNELS);
    else label_points(&from, sampled, logits, category, labels);
    return POEM_MODEL_OK;
}
