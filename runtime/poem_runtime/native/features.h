/* This CPU's feature bits, in the words that sources.py builds its masks for. */
#pragma once

#include "system.h"

enum { FEATURE_WORDS = 5 };

#if defined(__x86_64__)
#include <cpuid.h>

static void read_features(uint32_t words[FEATURE_WORDS]) {
    uint32_t unused, has_xgetbv = 1u << 27;
    __get_cpuid(1, &unused, &unused, &words[0], &unused);
    __get_cpuid_count(7, 0, &unused, &words[1], &words[2], &unused);
    __get_cpuid(0x80000001, &unused, &unused, &words[3], &unused);
    /* Which vector registers the kernel saves. */
    if (words[0] & has_xgetbv) __asm__ volatile("xgetbv" : "=a"(words[4]), "=d"(unused) : "c"(0));
}
#else
static void read_features(uint32_t words[FEATURE_WORDS]) {
    enum { AT_HWCAP = 16 };
    unsigned long entries[64][2];
    size_t count = read_start("/proc/self/auxv", entries, sizeof entries) / sizeof *entries;
    words[0] = ~0u; /* without /proc there is nothing to refuse the CPU on */
    for (size_t at = 0; at < count; at++)
        if (entries[at][0] == AT_HWCAP) words[0] = entries[at][1];
}
#endif
