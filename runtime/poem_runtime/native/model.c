/* The entry points: argument checks, the workspace, and the loop over stages. */
#include "context.h"
#include "features.h"

typedef int32_t stage(const uint8_t *constants, const float *points, float *output, uint8_t *arena, int32_t count,
                      int32_t category, int32_t part, int32_t parts, void *probe, int32_t room);

/* A function of the input pipeline, which poem_kernels.pipeline generates. */
typedef int32_t step(const uint8_t *constants, uint8_t *scratch, const void *points, size_t stride,
                     const poem_model_field *fields, int32_t count, int32_t up, int32_t organised, int32_t raw,
                     int32_t category, int32_t capacity, int32_t run, float *inputs, const float *logits,
                     int32_t *labels, poem_model_result *result, const void *objects, const int32_t *members);

struct variant {
    const char *schedule;
    uint32_t features[FEATURE_WORDS];
    stage *const *stages;
    step *prepare, *conclude, *group;
};

#include "program.h"

/* Offsets from the first multiple of 64 in the workspace, where the context itself lies. */
typedef struct {
    uint64_t workers, scratch, objects, members, staged_points, staged_output, arena, end;
} layout;

static uint64_t aligned(uint64_t bytes) { return (bytes + 63) & ~(uint64_t)63; }

static layout lay_out(int32_t max_points, int32_t threads) {
    int32_t usual = MAX(POEM_MODEL_POINTS, SELF_TEST_POINTS), largest = MAX(MIN(max_points, POEM_MODEL_MAX_POINTS), usual);
    uint64_t staged = POEM_MODEL_RESAMPLES ? usual : largest, scan = POEM_MODEL_SCENE ? aligned(max_points) : 0;
    uint64_t tiles = (largest - 1) / ARENA_TILE + 1, rows = POEM_MODEL_OUTPUT_ROWS ? POEM_MODEL_OUTPUT_ROWS : staged;
    layout at;
    at.workers = aligned(sizeof(poem_model_context));
    at.scratch = at.workers + aligned((threads - 1) * sizeof(worker));
    at.objects = at.scratch + aligned(PIPELINE_SCRATCH) + scan * PIPELINE_SCRATCH_PER_POINT;
    at.members = at.objects + aligned((uint32_t)scan / LEAST_OBJECT_POINTS * (uint64_t)sizeof(poem_model_object));
    at.staged_points = at.members + scan * sizeof(int32_t);
    at.staged_output = at.staged_points + aligned(staged * POEM_MODEL_INPUT_CHANNELS * sizeof(float));
    at.arena = at.staged_output + aligned(rows * POEM_MODEL_OUTPUT_CHANNELS * sizeof(float));
    at.end = at.arena + ARENA_SHARED + ARENA_SHARED_PER_TILE * tiles +
             threads * (ARENA_PRIVATE + ARENA_PRIVATE_PER_TILE * tiles);
    return at;
}

static const struct variant *best_variant(void) {
    uint32_t present[FEATURE_WORDS] = {0};
    read_features(present);
    for (const struct variant *variant = VARIANTS; variant < VARIANTS + COUNT_OF(VARIANTS); variant++) {
        uint32_t missing = 0;
        for (int word = 0; word < FEATURE_WORDS; word++) missing |= variant->features[word] & ~present[word];
        if (!missing) return variant;
    }
    return NULL;
}

static int check_sizes(int32_t max_points, int32_t threads) {
    if (threads < 1 || threads > POEM_MODEL_MAX_THREADS) return POEM_MODEL_BAD_ARGUMENT;
    bool in_blocks = POEM_MODEL_SCENE & POEM_MODEL_RESAMPLES;
    if (max_points < 1 || max_points > (in_blocks ? 1 << 30 : POEM_MODEL_MAX_POINTS)) return POEM_MODEL_BAD_COUNT;
    return lay_out(max_points, threads).end >= PTRDIFF_MAX ? POEM_MODEL_NO_MEMORY : POEM_MODEL_OK;
}

size_t poem_model_workspace_size(int32_t max_points, int32_t threads) {
    return check_sizes(max_points, threads) ? 0 : lay_out(max_points, threads).end + 63;
}

int poem_model_open(poem_model_context **context, int32_t max_points, int32_t threads, void *workspace, size_t size) {
    if (!context) return POEM_MODEL_BAD_ARGUMENT;
    *context = NULL;
    const struct variant *variant = best_variant();
    int status = variant ? check_sizes(max_points, threads) : POEM_MODEL_WRONG_CPU;
    if (status) return status;
    size_t needed = poem_model_workspace_size(max_points, threads), mapped = workspace ? 0 : needed;
    if (workspace && size < needed) return POEM_MODEL_SMALL_WORKSPACE;
    if (!workspace && !(workspace = map(needed, -1))) return POEM_MODEL_NO_MEMORY;

    uint8_t *base = (uint8_t *)(uintptr_t)aligned((uintptr_t)workspace);
    layout at = lay_out(max_points, threads);
    *context = (poem_model_context *)base;
    **context = (poem_model_context){
        .variant = variant,
        .workers = {.workers = (worker *)(base + at.workers), .count = threads - 1},
        .max_points = max_points,
        .arena = base + at.arena,
        .staged_points = (float *)(base + at.staged_points),
        .staged_output = (float *)(base + at.staged_output),
        .scratch = base + at.scratch,
        .result = {.inputs = (float *)(base + at.staged_points), .members = (int32_t *)(base + at.members),
                   .objects = (poem_model_object *)(base + at.objects)},
        .mapped = mapped,
    };
    wake_pool(&(*context)->workers);
    return POEM_MODEL_OK;
}

void poem_model_close(poem_model_context *context) {
    if (!context) return;
    stop_pool(&context->workers);
    if (context->mapped) unmap(context, context->mapped);
}

typedef struct {
    poem_model_context *context;
    stage *function;
    const float *points;
    float *output;
    int32_t count, category;
} job;

static void run_part(void *argument, int32_t part) {
    const job *call = argument;
    poem_model_context *context = call->context;
    call->function(poem_model_constants, call->points, call->output, context->arena, call->count, call->category, part,
                   context->workers.count + 1, context->observer ? context : NULL,
                   POEM_MODEL_RESAMPLES ? call->count : MAX(call->count, context->max_points));
}

static void run_stages(poem_model_context *context, const float *points, int32_t count, int32_t category,
                       float *output) {
    job call = {context, NULL, points, output, count, POEM_MODEL_TAKES_CATEGORY ? category : 0};
    wake_pool(&context->workers);
    context->workers.calling = true;
    for (int32_t index = 0; index < COUNT_OF(PARALLEL); index++) {
        call.function = context->variant->stages[index];
        if (PARALLEL[index]) run_on_pool(&context->workers, run_part, &call);
        else run_part(&call, 0);
    }
    context->workers.calling = false;
}

/* Adding one to an exponent of all ones carries into the sign bit. With no early exit, the loop is vectorised. */
static bool all_finite(const float *values, size_t count) {
    typedef uint32_t __attribute__((may_alias)) bits;
    uint32_t carries = 0;
    for (size_t at = 0; at < count; at++) carries |= (((const bits *)values)[at] & 0x7f800000) + 0x00800000;
    return !(carries >> 31);
}

static bool bad_category(int32_t category) {
    return POEM_MODEL_CATEGORIES ? category < 0 || category >= POEM_MODEL_CATEGORIES
                                 : POEM_MODEL_TAKES_CATEGORY && category < 0;
}

int poem_model_run(poem_model_context *context, const float *points, int32_t count, int32_t category, float *output) {
    if (!context || !points || !output) return POEM_MODEL_BAD_ARGUMENT;
    if (count < 1 || count > MIN(context->max_points, POEM_MODEL_MAX_POINTS)) return POEM_MODEL_BAD_COUNT;
    if (bad_category(category)) return POEM_MODEL_BAD_CATEGORY;
    if (!all_finite(points, (size_t)count * POEM_MODEL_INPUT_CHANNELS)) return POEM_MODEL_NOT_FINITE;
    run_stages(context, points, count, category, output);
    return POEM_MODEL_OK;
}

int poem_model_predict(poem_model_context *context, const poem_model_cloud *cloud, int32_t category, int32_t *labels,
                       float *logits) {
    enum { WIDTH = POEM_MODEL_INPUT_CHANNELS };
    if (!context || !cloud || !cloud->points || !labels || WIDTH < 3) return POEM_MODEL_BAD_ARGUMENT;
    if (bad_category(category)) return POEM_MODEL_BAD_CATEGORY;
    if (cloud->count < 1 || (POEM_MODEL_SCENE && cloud->count > context->max_points)) return POEM_MODEL_BAD_COUNT;
    if (cloud->find_objects && !context->variant->group) return POEM_MODEL_BAD_ARGUMENT;
    size_t size = cloud->doubles ? sizeof(double) : sizeof(float), stride = cloud->stride ?: WIDTH * size;
    poem_model_field dense[WIDTH];
    const poem_model_field *fields = cloud->fields ?: dense;
    for (int32_t at = 0; at < WIDTH; at++) {
        dense[at] = (poem_model_field){at * size, cloud->doubles ? POEM_MODEL_FLOAT64 : POEM_MODEL_FLOAT32};
        int32_t type = fields[at].type;
        if (!type || type < (at < 3 ? 0 : POEM_MODEL_ABSENT) || type > POEM_MODEL_FLOAT64) return POEM_MODEL_BAD_ARGUMENT;
    }
    int32_t up = 0;
    while (up < COUNT_OF(UP_AXES) && !same_text(cloud->up ?: SCAN_UP, UP_AXES[up])) up++;
    if (up == COUNT_OF(UP_AXES) || (cloud->fields && !cloud->stride)) return POEM_MODEL_BAD_ARGUMENT;

    poem_model_result *result = &context->result;
    int32_t run = 0;
    logits = logits && !POEM_MODEL_SCENE ? logits : context->staged_output;
#define TAKE_STEP(name)                                                                                                \
    context->variant->name(poem_model_pipeline, context->scratch, cloud->points, stride, fields, cloud->count, up,     \
                           cloud->organised, cloud->raw_channels, category, context->max_points, run,                  \
                           context->staged_points, logits, labels, result, result->objects, result->members)
    for (result->runs = 1, result->object_count = 0; run < result->runs; run++) {
        TAKE_STEP(prepare);
        if (!result->points) return POEM_MODEL_BAD_COUNT;
        int32_t count = POEM_MODEL_RESAMPLES ? POEM_MODEL_POINTS : result->points;
        run_stages(context, context->staged_points, count, category, logits);
        TAKE_STEP(conclude);
    }
    if (cloud->find_objects) TAKE_STEP(group);
    return POEM_MODEL_OK;
}

const poem_model_result *poem_model_last_result(const poem_model_context *context) {
    return context ? &context->result : NULL;
}

int poem_model_self_test(poem_model_context *context, float *difference) {
    if (!context) return POEM_MODEL_BAD_ARGUMENT;
    for (int32_t at = 0; at < SELF_TEST_POINTS * POEM_MODEL_INPUT_CHANNELS; at++)
        context->staged_points[at] = poem_model_self_test_points[at % COUNT_OF(poem_model_self_test_points)];
    run_stages(context, context->staged_points, SELF_TEST_POINTS, 0, context->staged_output);
    float largest = 0;
    for (int32_t at = 0; at < COUNT_OF(poem_model_self_test_output); at++) {
        float found = context->staged_output[at], expected = poem_model_self_test_output[at];
        if (found == expected || (__builtin_isnan(found) && __builtin_isnan(expected))) continue;
        float gap = __builtin_fabsf(found - expected);
        largest = MAX(largest, __builtin_isnan(gap) ? __builtin_inff() : gap);
    }
    if (difference) *difference = largest;
    return largest <= SELF_TEST_TOLERANCE ? POEM_MODEL_OK : POEM_MODEL_WRONG_ANSWER;
}

void poem_model_observe(poem_model_context *context, poem_model_observer *observer, void *user) {
    if (context) context->observer = observer, context->user = user;
}

/* Stages call this when they are given a probe. */
void poem_model_probe(poem_model_context *context, int32_t kernel, const void *data, int32_t first, int32_t rows,
                      const int32_t *slots) {
    context->observer(context->user, kernel, data, first, rows, slots);
}

const char *poem_model_schedule(const poem_model_context *context) { return context ? context->variant->schedule : NULL; }

const char *poem_model_label(int32_t index) { return index >= 0 && index < COUNT_OF(LABELS) ? LABELS[index] : NULL; }

const char *poem_model_category(int32_t index) {
    return index >= 0 && index < COUNT_OF(CATEGORIES) ? CATEGORIES[index] : NULL;
}

const char *poem_model_error(int status) {
    static const char *const messages[] = {
        [POEM_MODEL_OK] = "no error",
        [POEM_MODEL_BAD_ARGUMENT] = "a pointer is null, an argument is out of range, or the model has no objects",
        [POEM_MODEL_BAD_COUNT] = "there are no usable points, too many, or a scene is over 16 km wide",
        [POEM_MODEL_NOT_FINITE] = "the points must be finite, but hold NaN, infinity or a number too large for float32",
        [POEM_MODEL_BAD_CATEGORY] = "the category is out of range",
        [POEM_MODEL_SMALL_WORKSPACE] = "the workspace is too small",
        [POEM_MODEL_NO_MEMORY] = "there is not enough memory for the workspace",
        [POEM_MODEL_WRONG_CPU] = "this CPU lacks instructions that the kernels use; compile for another target",
        [POEM_MODEL_WRONG_ANSWER] = "the self-test gave a wrong answer",
    };
    return status >= 0 && status < COUNT_OF(messages) ? messages[status] : "unknown status";
}
