/* Linux system calls, made directly: the code depends on no C library, so no board's glibc is too old for it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#define BY_ARCHITECTURE(x86_64, aarch64, armv7) x86_64
#elif defined(__aarch64__)
#define BY_ARCHITECTURE(x86_64, aarch64, armv7) aarch64
#else
#define BY_ARCHITECTURE(x86_64, aarch64, armv7) armv7
#endif

#define ASSEMBLY_FUNCTION(name, ...)                                                                                   \
    __asm__(".pushsection .text; .balign 4; .globl " #name "; .hidden " #name "; .type " #name ", %function\n" #name   \
            ":\n" BY_ARCHITECTURE(__VA_ARGS__) "\n.popsection")

enum {
    SYS_READ = BY_ARCHITECTURE(0, 63, 3),
    SYS_WRITE = BY_ARCHITECTURE(1, 64, 4),
    SYS_CLOSE = BY_ARCHITECTURE(3, 57, 6),
    SYS_LSEEK = BY_ARCHITECTURE(8, 62, 19),
    SYS_MMAP = BY_ARCHITECTURE(9, 222, 192),
    SYS_MUNMAP = BY_ARCHITECTURE(11, 215, 91),
    SYS_SIGPROCMASK = BY_ARCHITECTURE(14, 135, 175),
    SYS_SCHED_YIELD = BY_ARCHITECTURE(24, 124, 158),
    SYS_GETPID = BY_ARCHITECTURE(39, 172, 20),
    SYS_FUTEX = BY_ARCHITECTURE(202, 98, 240),
    SYS_CLOCK_GETTIME = BY_ARCHITECTURE(228, 113, 263),
    SYS_EXIT_GROUP = BY_ARCHITECTURE(231, 94, 248),
    SYS_OPENAT = BY_ARCHITECTURE(257, 56, 322),
    SYS_READLINKAT = BY_ARCHITECTURE(267, 78, 332),
};
enum { AT_FDCWD = -100, READ_WRITE = 3, MAP_PRIVATE = 2, MAP_ANONYMOUS = 0x20, MAP_NORESERVE = 0x4000 };

#define COUNT_OF(array) ((int32_t)(sizeof(array) / sizeof *(array)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Returns the result, or minus the error number. No call here needs a sixth argument other than 0. */
static inline long system_call(long number, long a, long b, long c, long d, long e) {
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#else
    register long r7 __asm__("r7") = number, r0 __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c;
    register long r3 __asm__("r3") = d, r4 __asm__("r4") = e, r5 __asm__("r5") = 0;
    __asm__ volatile("svc 0" : "+r"(r0) : "r"(r7), "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5) : "memory");
    return r0;
#endif
}

/* Zeroed memory, or a private copy of a file if `file` is not -1. Pages cost nothing until they are touched. */
static inline void *map(size_t size, long file) {
    long flags = MAP_PRIVATE | MAP_NORESERVE | (file < 0 ? MAP_ANONYMOUS : 0);
    long address = system_call(SYS_MMAP, 0, size, READ_WRITE, flags, file);
    return (unsigned long)address > -4096UL ? NULL : (void *)address;
}

static inline void unmap(void *address, size_t size) { system_call(SYS_MUNMAP, (long)address, size, 0, 0, 0); }

static inline long open_file(const char *path) {
    enum { O_CLOEXEC = 0x80000, O_LARGEFILE = BY_ARCHITECTURE(0, 0, 0x20000) }; /* 64-bit kernels imply the second */
    return system_call(SYS_OPENAT, AT_FDCWD, (long)path, O_CLOEXEC | O_LARGEFILE, 0, 0);
}

static inline void close_file(long file) { system_call(SYS_CLOSE, file, 0, 0, 0, 0); }

/* The number of bytes read from the start of a file, which is 0 if it cannot be read. */
static inline size_t read_start(const char *path, void *buffer, size_t capacity) {
    long file = open_file(path), got;
    size_t size = 0;
    if (file < 0) return 0;
    while ((got = system_call(SYS_READ, file, (long)buffer + size, capacity - size, 0, 0)) > 0) size += got;
    close_file(file);
    return size;
}

static inline bool same_text(const char *a, const char *b) {
    while (*a && *a == *b) a++, b++;
    return *a == *b;
}
