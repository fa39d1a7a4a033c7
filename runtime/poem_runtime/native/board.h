/* What Linux tells about the machine. A fact that it does not expose is NULL, NaN or -1. */
#pragma once

#include "text.h"

typedef struct {
    const char *board, *cpu, *governor;
    double clock_mhz, temperature_c;
    int throttled;
} board;

#define FIRST_CPU "/sys/devices/system/cpu/cpu0/"

/* The rest of the line on which `key` first appears in a file; the first line if `key` is NULL. */
static const char *read_fact(const char *path, const char *key) {
    enum { CAPACITY = 8192 };
    char *text = allocate(CAPACITY);
    read_start(path, text, CAPACITY - 1);
    char *value = key ? (char *)after(text, key) : text, *end;
    if (!value) return NULL;
    while (*value == ' ' || *value == '\t' || *value == ':') value++;
    for (end = value; *end && *end != '\n';) end++;
    *end = 0;
    return *value ? value : NULL;
}

static double read_quantity(const char *path, const char *key) {
    const char *text = read_fact(path, key);
    int32_t value = text ? read_number(&text) : -1;
    return value < 0 ? __builtin_nan("") : value;
}

/* A 64-bit ARM kernel gives the core's part number in place of a name. */
static const char *cpu_name(void) {
    static const char *const parts[][2] = {
        {"0xc07", "Cortex-A7"},  {"0xd03", "Cortex-A53"},    {"0xd05", "Cortex-A55"}, {"0xd07", "Cortex-A57"},
        {"0xd08", "Cortex-A72"}, {"0xd0b", "Cortex-A76"},    {"0xd41", "Cortex-A78"}, {"0xd42", "Cortex-A78AE"},
        {"0x003", "Denver 2"},   {"0x004", "NVIDIA Carmel"},
    };
    const char *part = read_fact("/proc/cpuinfo", "CPU part");
    for (int32_t at = 0; part && at < COUNT_OF(parts); at++)
        if (same_text(part, parts[at][0])) return parts[at][1];
    return read_fact("/proc/cpuinfo", "model name");
}

/* Whether the clock has been held down since boot: a Pi's firmware flags, or an Intel core's count of events. */
static int throttled(void) {
    const char *flags = read_fact("/sys/devices/platform/soc/soc:firmware/get_throttled", NULL);
    if (!flags) flags = read_fact(FIRST_CPU "thermal_throttle/core_throttle_count", NULL);
    return flags ? !same_text(flags, "0") : -1;
}

/* QEMU shows its guest the guest's own path as /proc/self/exe, but passes any other spelling on to the kernel. */
static bool emulated(void) {
    char claimed[512] = {0}, real[512] = {0};
    system_call(SYS_READLINKAT, AT_FDCWD, (long)"/proc/self/exe", (long)claimed, sizeof claimed - 1, 0);
    system_call(SYS_READLINKAT, AT_FDCWD, (long)"/proc/self/./exe", (long)real, sizeof real - 1, 0);
    return !same_text(claimed, real);
}

static board read_board(void) {
    double clock_mhz = read_quantity(FIRST_CPU "cpufreq/scaling_cur_freq", NULL) / 1000;
    return (board){
        .board = read_fact("/sys/firmware/devicetree/base/model", NULL),
        .cpu = cpu_name(),
        .governor = read_fact(FIRST_CPU "cpufreq/scaling_governor", NULL),
        .clock_mhz = clock_mhz > 0 ? clock_mhz : read_quantity("/proc/cpuinfo", "cpu MHz"),
        .temperature_c = read_quantity("/sys/class/thermal/thermal_zone0/temp", NULL) / 1000,
        .throttled = throttled(),
    };
}

static double peak_memory_bytes(void) {
    double peak = read_quantity("/proc/self/status", "VmHWM");
    return 1024 * (peak > 0 ? peak : read_quantity("/proc/self/status", "VmRSS"));
}
