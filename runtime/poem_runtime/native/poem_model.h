/* A point-cloud network compiled by poem-edge. Link with -lpoem_model, and with -pthread before glibc 2.34.
 *
 *     poem_model_context *context;
 *     poem_model_open(&context, POEM_MODEL_POINTS, 1, NULL, 0);
 *     poem_model_run(context, points, count, 0, output);
 *     poem_model_close(context);
 *
 * A context serves one call at a time. Different contexts may be used from different threads at once.
 */
#ifndef POEM_MODEL_H
#define POEM_MODEL_H

#include <stddef.h>
#include <stdint.h>

/* @FACTS@ */
#define POEM_MODEL_MAX_THREADS 256

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Every function that can fail returns one of these. */
enum {
    POEM_MODEL_OK = 0,
    POEM_MODEL_BAD_ARGUMENT = 1,    /* a null pointer, or a thread count, up axis or field out of range */
    POEM_MODEL_BAD_COUNT = 2,       /* no points, or more than the context or the network allows */
    POEM_MODEL_NOT_FINITE = 3,      /* NaN or infinity among the points */
    POEM_MODEL_BAD_CATEGORY = 4,    /* the category is out of range */
    POEM_MODEL_SMALL_WORKSPACE = 5, /* the caller's workspace is smaller than poem_model_workspace_size */
    POEM_MODEL_NO_MEMORY = 6,       /* the workspace could not be allocated */
    POEM_MODEL_WRONG_CPU = 7,       /* this CPU lacks instructions that the kernels use */
    POEM_MODEL_WRONG_ANSWER = 8     /* the self-test failed */
};

/* A short description of a status. */
const char *poem_model_error(int status);

typedef struct poem_model_context poem_model_context;

/* The bytes that poem_model_open needs, or 0 if the arguments are out of range. */
size_t poem_model_workspace_size(int32_t max_points, int32_t threads);

/* Check the CPU and start `threads - 1` workers. `max_points` is the most that a run, or a scene, will have.
 * `workspace` is the caller's memory, of any alignment and contents, and must outlive the context. If it is NULL, the
 * memory is allocated here. No other function allocates. */
int poem_model_open(poem_model_context **context, int32_t max_points, int32_t threads, void *workspace, size_t size);

/* Stop the workers and free what poem_model_open allocated. NULL is allowed. */
void poem_model_close(poem_model_context *context);

/* The network alone, on every point, with no preprocessing. `points` is count x POEM_MODEL_INPUT_CHANNELS and `output`
 * is rows x POEM_MODEL_OUTPUT_CHANNELS, where rows is POEM_MODEL_OUTPUT_ROWS or, if that is 0, `count`.
 * `category` is ignored unless POEM_MODEL_TAKES_CATEGORY. */
int poem_model_run(poem_model_context *context, const float *points, int32_t count, int32_t category, float *output);

/* The type of a field. These are the numbers of ROS's PointField, so its `datatype` can be passed on.
 * A channel that the scan lacks is ABSENT, and reads as zeros. */
enum {
    POEM_MODEL_ABSENT = -1,
    POEM_MODEL_INT8 = 1, POEM_MODEL_UINT8, POEM_MODEL_INT16, POEM_MODEL_UINT16,
    POEM_MODEL_INT32, POEM_MODEL_UINT32, POEM_MODEL_FLOAT32, POEM_MODEL_FLOAT64
};

/* One number in a point's record, in the machine's byte order and at any alignment. */
typedef struct {
    size_t offset; /* bytes from the start of the record */
    int32_t type;
} poem_model_field;

/* A scan in its own units, read where it lies. Members left at zero take their defaults. */
typedef struct {
    const void *points;
    int32_t count;
    int32_t doubles;      /* without `fields`: 1 if the numbers are double, 0 if float */
    size_t stride;        /* bytes from one point to the next; 0 if there are no `fields` and no gaps */
    const char *up;       /* "x", "y", "z", "-x", "-y" or "-z"; NULL for the model's usual axis */
    int32_t raw_channels; /* for a model that records no scales: 1 to scale colours and intensity as for a file */
    int32_t organised;    /* 1 for a sensor's grid, where every (0, 0, 0) is a missing return */
    /* Where x, y, z and each of the model's further numbers are. NULL if they begin the record, side by side. */
    const poem_model_field *fields;
    int32_t find_objects; /* 1 to group the points of a scene model's countable labels: see poem_model_result */
} poem_model_cloud;

/* Label a scan of any size, with the very code that `predict` runs in Python. `labels` receives one label or, if
 * POEM_MODEL_OUTPUT_ROWS is 0, one for each point of the scan, with -1 for a missing return. `logits`, if not NULL,
 * receives the network's output for the POEM_MODEL_POINTS points that it saw. A scene model leaves `logits` alone, and
 * takes up to the context's `max_points`. */
int poem_model_predict(poem_model_context *context, const poem_model_cloud *cloud, int32_t category, int32_t *labels,
                       float *logits);

/* An upright box: its length, the longer side, lies `heading` radians anticlockwise from x. */
typedef struct {
    double centre[3], size[3], heading, confidence;
    int32_t label, points;
} poem_model_object;

typedef struct {
    float confidence;    /* the label's calibrated probability; for segmentation, the mean over the points seen */
    int32_t unknown;     /* 1 if the scan has too few points, or the confidence is too low */
    int32_t points;      /* the distinct points that the network saw */
    int32_t dropped;     /* missing returns */
    int32_t runs, object_count;
    const float *inputs; /* what it saw in the last of its runs: POEM_MODEL_POINTS x POEM_MODEL_INPUT_CHANNELS */
    const poem_model_object *objects;
    const int32_t *members; /* with `find_objects`: for each point, its position among `objects`, or -1 */
} poem_model_result;

/* More about the context's last successful prediction. Its next call overwrites this. */
const poem_model_result *poem_model_last_result(const poem_model_context *context);

/* The name of a label or a category, in UTF-8, or NULL if it has none. */
const char *poem_model_label(int32_t index);
const char *poem_model_category(int32_t index);

/* The kernels in use, such as "avx2" or "neon". NULL if the context is. */
const char *poem_model_schedule(const poem_model_context *context);

/* Run the stored cloud and compare with its stored answer. `difference`, if not NULL, receives the largest gap. */
int poem_model_self_test(poem_model_context *context, float *difference);

/* Called after each kernel has finished a run of rows, on whichever thread ran it. `data` is the kernel's output for
 * rows `first`, `first + 1`, ... or, if `slots` is not NULL, for the rows that it lists. */
typedef void poem_model_observer(void *user, int32_t kernel, const void *data, int32_t first, int32_t rows,
                                 const int32_t *slots);

/* Watch the context's later calls, for profiles and layer-by-layer checks. A NULL observer turns this off. */
void poem_model_observe(poem_model_context *context, poem_model_observer *observer, void *user);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
