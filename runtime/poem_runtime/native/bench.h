/* `poem-run bench`, which also takes the timings for `poem bench`. */
#pragma once

#include "arrays.h"
#include "board.h"
#include "facts.h"
#include "options.h"

enum { WARM_UP_MS = 100, TIMING_MS = 1000, PROFILE_MS = 500, MIN_RUNS = 3, MAX_RUNS = 20000 };
enum { KERNEL_COUNT = COUNT_OF(KERNELS), WATCH_MS = 500, FIRMWARE_LAG_MS = 2100 };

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

/* Time calls for a second, or `wanted` of them. Gives their number, and the times in rising order. */
static int32_t time_calls(workload *work, int32_t wanted, double *times, double *total) {
    int32_t runs = 0;
    for (double watched = 0; wanted ? runs < wanted : runs < MAX_RUNS && (runs < MIN_RUNS || *total < TIMING_MS);) {
        *total += times[runs++] = time_call(work);
        if (*total > watched + WATCH_MS) watched = *total, throttle_count();
    }
    for (int32_t gap = runs / 2; gap; gap = gap == 2 ? 1 : gap * 5 / 11) /* Shell sort */
        for (int32_t next = gap; next < runs; next++)
            for (int32_t at = next; at >= gap && times[at] < times[at - gap]; at -= gap) {
                double larger = times[at - gap];
                times[at - gap] = times[at], times[at] = larger;
            }
    return runs;
}

/* One fact, as part of the JSON document or as text, which leaves out what is not `known`. */
#define SHOW(known, as_json, as_text, ...) say(given->json ? (as_json) : (known) ? as_text : "", __VA_ARGS__)

static int bench(const options *given) {
    if (given->file_count > 1) FAIL("bench takes at most one file of clouds");
    if (given->file_count && given->points) FAIL("give --points or a file of clouds, not both");
    workload work = {.input = given->file_count ? network_input(given->files[0])
                                                : generated_clouds(given->points ?: POEM_MODEL_POINTS)};
    work.context = open_context(work.input.points, given->threads);
    work.output = allocate(output_size(work.input.points));
    double count_before = throttle_count(), first = time_call(&work), total = 0;
    for (double spent = first; spent < WARM_UP_MS;) spent += time_call(&work);
    double *times = allocate((given->runs ?: MAX_RUNS) * sizeof(double));
    int32_t runs = time_calls(&work, given->runs, times, &total);
    /* Read at once, while the core is still hot and at its working clock. */
    double clock = clock_mhz(), temperature = temperature_c(), peak = peak_memory_bytes();
    /* A Pi's flags for the last calls come late. Its firmware lowers the clock without the kernel's knowledge. */
    bool has_firmware = firmware_flags();
    for (double start = now_ms(); has_firmware && now_ms() - start < FIRMWARE_LAG_MS; throttle_count())
        for (double spent = 0; spent < WATCH_MS;) spent += time_call(&work);
    int throttled = count_before >= 0 ? throttle_count() > count_before : -1;
    if (has_firmware && throttled) clock = __builtin_nan("");
    const char *board = read_fact("/sys/firmware/devicetree/base/model", NULL), *cpu = cpu_name();
    const char *governor = read_fact(FIRST_CPU "cpufreq/scaling_governor", NULL);

    SHOW(emulated(), "{\"emulated\": %b", "EMULATED: these times say nothing about a real board\n", emulated());
    SHOW(true, ", \"target\": %j, \"schedule\": %j, \"artifact\": %j", "artifact     %s, %s kernels\n", TARGET,
         poem_model_schedule(work.context), ARTIFACT_ID);
    SHOW(true, ", \"runs\": %d, \"clouds\": %j, \"points\": %d", "workload     %d runs on %s clouds of %d points\n",
         runs, given->file_count ? "given" : "generated", work.input.points);
    SHOW(true, ", \"threads\": %d, \"warmup_ms\": %6", "threads      %d\nfirst call   %3 ms\n", given->threads, first);
    SHOW(true, ", \"latency_ms\": {\"min\": %6, \"median\": %6, \"p99\": %6}",
         "latency      min %3, median %3, p99 %3 ms\n", times[0],
         (times[(runs - 1) / 2] + times[runs / 2]) / 2, times[(runs * 99 + 99) / 100 - 1]);
    SHOW(true, ", \"clouds_per_second\": %3", "throughput   %1 clouds/s\n", 1000.0 * runs / total);
    SHOW(false, peak > 0 ? ", \"peak_memory_bytes\": %z" : ", \"peak_memory_bytes\": null", "", (size_t)peak);
    SHOW(peak > 0, "", "peak memory  %2 MB\n", peak / 1e6);
    SHOW(false, ", \"workspace_bytes\": %z", "", poem_model_workspace_size(work.input.points, given->threads));
    SHOW(board, ", \"device\": {\"board\": %j, \"architecture\": %j", "board        %s\n", board, ARCHITECTURE);
    SHOW(cpu, ", \"cpu\": %j", "cpu          %s\n", cpu);
    SHOW(governor, ", \"governor\": %j", "governor     %s\n", governor);
    SHOW(clock > 0, ", \"clock_mhz\": %0", "clock        %0 MHz\n", clock);
    SHOW(temperature > 0, ", \"temperature_c\": %1", "temperature  %1 C\n", temperature);
    SHOW(throttled >= 0, ", \"throttled\": %b}", throttled ? "throttled    yes\n" : "throttled    no\n", throttled);

    static profile probed;
    if (given->profile) profile_kernels(work, &probed);
    for (int32_t at = 0; given->profile && at < KERNEL_COUNT; at++) {
        say(given->json ? (at ? ", " : ", \"profile\": [") : at ? "" : "\nms on one thread, by kernel\n");
        SHOW(true, "{\"ms\": %6, \"layer\": %j, \"kernel\": %j}", "%4  %s  %s\n", probed.spent[at], KERNELS[at].layer,
             KERNELS[at].name);
    }
    if (given->json) say(given->profile ? "]}\n" : "}\n");
    return 0;
}
