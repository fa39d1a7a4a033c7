/* `poem-run`: the commands of `poem` that a board needs, for one model, with no Python and no C library. */
#include "bench.h"
#include "label.h"

static int verify(const options *given) {
    poem_model_context *context = open_context(1, given->threads);
    float difference;
    bool passed = poem_model_self_test(context, &difference) == POEM_MODEL_OK;
    const char *schedule = poem_model_schedule(context);
    if (given->json)
        say("{\"ok\": %b, \"target\": %j, \"emulated\": %b, \"self_test\": {\"passed\": %b, \"difference\": %g, "
            "\"schedule\": %j}}\n",
            passed, TARGET, emulated(), passed, difference, schedule);
    else
        say("self-test %s on the %s kernels; largest difference %g\n", passed ? "passed" : "FAILED", schedule,
            difference);
    return !passed;
}

/* For each run of rows of a tapped kernel: int32 kernel, row count and bytes a row, then the row numbers and the bits.
 */
static void write_tap(void *, int32_t kernel, const void *data, int32_t first, int32_t rows, const int32_t *slots) {
    int32_t head[] = {kernel, rows, KERNELS[kernel].tap_bytes};
    if (!KERNELS[kernel].tap_bytes) return;
    put_bytes(head, sizeof head);
    for (int32_t row = 0; row < rows; row++) put_bytes(&(int32_t){slots ? slots[row] : first + row}, sizeof(int32_t));
    put_bytes(data, (size_t)rows * KERNELS[kernel].tap_bytes);
}

static int network(const options *given) {
    if (given->file_count != 1) FAIL("network takes one file of clouds");
    array input = network_input(given->files[0]);
    poem_model_context *context = open_context(input.points, given->trace ? 1 : given->threads);
    float *output = allocate(output_size(input.points));
    int32_t category = POEM_MODEL_TAKES_CATEGORY ? category_of(given) : 0, end_of_taps = -1;
    if (given->trace) poem_model_observe(context, write_tap, NULL);
    for (int32_t index = 0; index < input.clouds; index++) {
        require(poem_model_run(context, cloud_at(&input, index), input.points, category, output));
        if (given->trace) put_bytes(&end_of_taps, sizeof end_of_taps);
        put_bytes(output, output_size(input.points));
    }
    return 0;
}

/* With no dynamic loader to do it, the position-independent image adds its own address to the pointers in its data. */
static void relocate(void) {
    enum { DT_RELA = 7, DT_RELASZ = 8, DT_REL = 17, DT_RELSZ = 18, RELATIVE = BY_ARCHITECTURE(8, 1027, 23) };
    enum { E_TYPE = 16, ET_DYN = 3 };
    const bool has_addends = sizeof(long) == 8;
    extern __attribute__((visibility("hidden"))) const uintptr_t _DYNAMIC[];
    extern __attribute__((visibility("hidden"))) char __ehdr_start[];
    uintptr_t base = (uintptr_t)__ehdr_start, table = 0, size = 0;
    /* The standalone executable has fixed addresses, and only a placeholder for _DYNAMIC. */
    if (__ehdr_start[E_TYPE] != ET_DYN) return;
    for (const uintptr_t *entry = _DYNAMIC; *entry; entry += 2) {
        if (*entry == DT_RELA || *entry == DT_REL) table = base + entry[1];
        if (*entry == DT_RELASZ || *entry == DT_RELSZ) size = entry[1];
    }
    for (const uintptr_t *entry = (uintptr_t *)table; (uintptr_t)entry < table + size; entry += 2 + has_addends) {
        uintptr_t *place = (uintptr_t *)(base + entry[0]);
        if (entry[1] == RELATIVE) *place = base + (has_addends ? entry[2] : *place);
    }
}

__attribute__((noinline)) static int dispatch(const char **arguments) {
    sink.file = STANDARD_OUTPUT;
    options given = parse_options(arguments);
    if (!given.command) FAIL("give a command: run, verify, bench or network; see --help");
    if (same_text(given.command, "run")) return label_files(&given);
    if (same_text(given.command, "verify")) return verify(&given);
    if (same_text(given.command, "bench")) return bench(&given);
    if (same_text(given.command, "network")) return network(&given);
    FAIL("unknown command %s; see --help", given.command);
}

/* The kernel starts a program with the argument count on top of the stack, then the name, then the arguments. */
void enter(const char **stack) {
    relocate();
    finish(dispatch(stack + 2));
}

ASSEMBLY_FUNCTION(_start, "mov %rsp, %rdi; call enter", "mov x0, sp; bl enter", "mov r0, sp; bl enter");
