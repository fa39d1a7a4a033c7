/* `poem-run bench`, which also takes the timings for `poem bench`. */
#pragma once

#include "arrays.h"
#include "board.h"
#include "facts.h"
#include "options.h"
#include "sort.h"

enum { WARM_UP_MS = 100, TIMING_MS = 1000, PROFILE_MS = 500, MIN_RUNS = 3, MAX_RUNS = 20000 };
enum { KERNEL_COUNT = COUNT_OF(KERNELS) };

static double now_ms(void) {
    enum { CLOCK_MONOTONIC = 1 };
    long time[2] = {0};
    system_call(SYS_CLOCK_GETTIME, CLOCK_MONOTONIC, (long)time, 0, 0, 0);
    return time[0] * 1e3 + time[1] * 1e-6;
}

/* A clock of any rate, cheap enough to read after every tile. Not every 32-bit kernel lets programs read one. */
static double ticks(void) {
#if defined(__x86_64__)
    return (int64_t)__builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    int64_t count;
    __asm__ volatile("isb; mrs %0, cntvct_el0" : "=r"(count));
    return count;
#else
    return now_ms();
#endif
}

static float uniform(uint32_t *state) {
    *state = *state * 1664525 + 1013904223;
    return (int32_t)*state * 0x1p-31f;
}

/* Points on the faces of three boxes. The kernels' shortcuts depend on the data, and scans are surfaces too. */
static array generated_clouds(int32_t points) {
    array made = {NULL, points > 20000 ? 1 : 8, points, POEM_MODEL_INPUT_CHANNELS, sizeof(float), NULL, 0};
    float *value = allocate((uint64_t)made.clouds * points * made.columns * sizeof(float));
    uint32_t state = 1;
    made.data = (char *)value;
    for (int32_t cloud = 0; cloud < made.clouds; cloud++) {
        float centre[3][3], half[3][3];
        for (int at = 0; at < 9; at++) {
            centre[at / 3][at % 3] = 0.25f * uniform(&state);
            half[at / 3][at % 3] = 0.28f + 0.22f * uniform(&state);
        }
        for (int32_t point = 0; point < points; point++) {
            int box = point % 3, face = point / 3 % 6;
            for (int axis = 0; axis < made.columns; axis++) {
                float along = axis == face / 2 ? face % 2 * 2 - 1 : uniform(&state);
                *value++ = axis < 3 ? centre[box][axis] + half[box][axis] * along : along;
            }
        }
    }
    return made;
}

typedef struct {
    poem_model_context *context;
    array input;
    float *output;
    int32_t calls;
} workload;

static double time_call(workload *work) {
    const float *cloud = cloud_at(&work->input, work->calls++ % work->input.clouds);
    double start = now_ms();
    require(poem_model_run(work->context, cloud, work->input.points, 0, work->output));
    return now_ms() - start;
}

typedef struct {
    double last, spent[KERNEL_COUNT];
} profile;

static void charge_kernel(void *user, int32_t kernel, const void *, int32_t, int32_t, const int32_t *) {
    profile *times = user;
    double now = ticks();
    times->spent[kernel] += now - times->last;
    times->last = now;
}

/* Milliseconds a call for each kernel, on one thread. Calls with the probe give the shares, and calls without it the
 * total, so the probe's own cost is not added. */
static void profile_kernels(workload work, profile *times) {
    double total_ms = 0, total_ticks = 0, start = now_ms();
    int32_t calls = 0;
    work.context = open_context(work.input.points, 1);
    for (; calls < 1 || now_ms() - start < PROFILE_MS; calls++) {
        poem_model_observe(work.context, charge_kernel, times);
        times->last = ticks();
        time_call(&work);
        work.calls--;
        poem_model_observe(work.context, NULL, NULL);
        total_ms += time_call(&work);
    }
    for (int32_t kernel = 0; kernel < KERNEL_COUNT; kernel++) total_ticks += times->spent[kernel];
    for (int32_t kernel = 0; kernel < KERNEL_COUNT; kernel++) times->spent[kernel] *= total_ms / calls / total_ticks;
}

typedef struct {
    int32_t runs;
    double first, min, median, p99, per_second, peak_bytes;
    board machine;
} timing;

static timing time_network(workload *work, int32_t wanted_runs) {
    timing result = {.first = time_call(work)};
    for (double spent = result.first; spent < WARM_UP_MS;) spent += time_call(work);
    int32_t limit = wanted_runs ? wanted_runs : MAX_RUNS, runs = 0;
    keyed *times = allocate(limit * sizeof(keyed));
    double total = 0;
    while (runs < limit && (wanted_runs || runs < MIN_RUNS || total < TIMING_MS))
        total += times[runs++].key = time_call(work);
    /* Read at once, while the core is still hot and at its working clock. */
    result.machine = read_board();
    sort(times, runs);
    result.runs = runs;
    result.min = times[0].key;
    result.median = (times[(runs - 1) / 2].key + times[runs / 2].key) / 2;
    result.p99 = times[(runs * 99 + 99) / 100 - 1].key;
    result.per_second = 1000.0 * runs / total;
    result.peak_bytes = peak_memory_bytes();
    return result;
}

static void print_json(const options *given, const workload *work, const timing *result, const profile *times) {
    const board *machine = &result->machine;
    say("{\"artifact\": %j, \"target\": %j, \"schedule\": %j, \"points\": %d, \"threads\": %d, \"runs\": %d, ",
        ARTIFACT_ID, TARGET, poem_model_schedule(work->context), work->input.points, given->threads, result->runs);
    say("\"clouds\": %j, \"emulated\": %b, \"warmup_ms\": %6, ", given->file_count ? "given" : "generated", emulated(),
        result->first);
    say("\"latency_ms\": {\"min\": %6, \"median\": %6, \"p99\": %6}, \"clouds_per_second\": %3, ", result->min,
        result->median, result->p99, result->per_second);
    if (result->peak_bytes > 0) say("\"peak_memory_bytes\": %z, ", (size_t)(result->peak_bytes / 1024) * 1024);
    else say("\"peak_memory_bytes\": null, ");
    say("\"workspace_bytes\": %z, ", poem_model_workspace_size(work->input.points, given->threads));
    say("\"device\": {\"architecture\": %j, \"board\": %j, \"cpu\": %j, \"governor\": %j, ", ARCHITECTURE,
        machine->board, machine->cpu, machine->governor);
    say("\"clock_mhz\": %0, \"temperature_c\": %1, \"throttled\": %b}", machine->clock_mhz, machine->temperature_c,
        machine->throttled);
    for (int32_t at = 0; given->profile && at < KERNEL_COUNT; at++)
        say("%s{\"kernel\": %j, \"layer\": %j, \"ms\": %6}%s", at ? ", " : ", \"profile\": [", KERNELS[at].name,
            KERNELS[at].layer, times->spent[at], at + 1 == KERNEL_COUNT ? "]" : "");
    say("}\n");
}

static void print_text(const options *given, const workload *work, const timing *result, const profile *times) {
    const board *machine = &result->machine;
    if (emulated()) say("EMULATED: these times say nothing about a real board\n");
    say("artifact     %s, %s kernels\n", TARGET, poem_model_schedule(work->context));
    say("workload     %d runs on %s clouds of %d points\n", result->runs, given->file_count ? "given" : "generated",
        work->input.points);
    say("threads      %d\nfirst call   %3 ms\n", given->threads, result->first);
    say("latency      min %3, median %3, p99 %3 ms\n", result->min, result->median, result->p99);
    say("throughput   %1 clouds/s\n", result->per_second);
    if (result->peak_bytes > 0) say("peak memory  %2 MB\n", result->peak_bytes / 1e6);
    if (machine->board) say("board        %s\n", machine->board);
    if (machine->cpu) say("cpu          %s\n", machine->cpu);
    if (machine->governor) say("governor     %s\n", machine->governor);
    if (machine->clock_mhz > 0) say("clock        %0 MHz\n", machine->clock_mhz);
    if (machine->temperature_c > 0) say("temperature  %1 C\n", machine->temperature_c);
    if (machine->throttled >= 0) say("throttled    %s\n", machine->throttled ? "yes, since boot" : "no");
    if (given->profile) say("\nms on one thread, by kernel\n");
    for (int32_t at = 0; given->profile && at < KERNEL_COUNT; at++)
        say("%4  %s  %s\n", times->spent[at], KERNELS[at].layer, KERNELS[at].name);
}

static int bench(const options *given) {
    static profile times;
    if (given->file_count > 1) FAIL("bench takes at most one file of clouds");
    if (given->file_count && given->points) FAIL("give --points or a file of clouds, not both");
    workload work = {0};
    work.input = given->file_count ? network_input(given->files[0])
                                   : generated_clouds(given->points ? given->points : POEM_MODEL_POINTS);
    work.context = open_context(work.input.points, given->threads);
    work.output = allocate(output_size(work.input.points));
    timing result = time_network(&work, given->runs);
    if (given->profile) profile_kernels(work, &times);
    (given->json ? print_json : print_text)(given, &work, &result, &times);
    return 0;
}
