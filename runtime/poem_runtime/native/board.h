/* What Linux tells about the machine. A fact that it does not expose is NULL or NaN. */
#pragma once

#include "text.h"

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

/* The hottest zone whose type names the processor. The first zone is another sensor on a Jetson Nano and on a PC. */
static double temperature_c(void) {
    char type[] = "/sys/class/thermal/thermal_zone0/type", temp[] = "/sys/class/thermal/thermal_zone0/temp";
    double hottest = -1;
    for (char zone = '0'; zone <= '9'; zone++) {
        type[sizeof type - sizeof "0/type"] = temp[sizeof temp - sizeof "0/temp"] = zone;
        const char *name = read_fact(type, NULL);
        if (!after(name, "cpu") && !after(name, "CPU") && !after(name, "x86_pkg") && !after(name, "bcm2835")) continue;
        double reading = read_quantity(temp, NULL);
        hottest = MAX(reading, hottest);
    }
    return hottest < 0 ? __builtin_nan("") : hottest / 1000;
}

/* What held a Pi's clock down in the kernel's last period of 2 s, as hexadecimal flags. The second path is a Pi 5's. */
static const char *firmware_flags(void) {
    const char *flags = read_fact("/sys/devices/platform/soc/soc:firmware/get_throttled", NULL);
    return flags ?: read_fact("/sys/devices/platform/soc@107c000000/soc@107c000000:firmware/get_throttled", NULL);
}

/* A number that rises when the clock is held down: an Intel core's own, or the calls that found a Pi's flags set. */
static double throttle_count(void) {
    static int32_t flagged;
    const char *flags = firmware_flags();
    if (flags) return flagged += !same_text(flags, "0");
    return read_quantity(FIRST_CPU "thermal_throttle/core_throttle_count", NULL);
}

static double clock_mhz(void) {
    double asked_for = read_quantity(FIRST_CPU "cpufreq/scaling_cur_freq", NULL) / 1000;
    return asked_for > 0 ? asked_for : read_quantity("/proc/cpuinfo", "cpu MHz");
}

/* QEMU shows its guest the guest's own path as /proc/self/exe, but passes any other spelling on to the kernel. */
static bool emulated(void) {
    char claimed[512] = {0}, real[512] = {0};
    system_call(SYS_READLINKAT, AT_FDCWD, (long)"/proc/self/exe", (long)claimed, sizeof claimed - 1, 0);
    system_call(SYS_READLINKAT, AT_FDCWD, (long)"/proc/self/./exe", (long)real, sizeof real - 1, 0);
    return !same_text(claimed, real);
}

static double peak_memory_bytes(void) {
    double peak = read_quantity("/proc/self/status", "VmHWM");
    if (!(peak > 0)) peak = read_quantity("/proc/self/status", "VmRSS");
    return peak > 0 ? 1024 * peak : 0;
}
