/* The functions that LLVM assumes a C library has. The static library leaves them to the program it is linked into. */
#include "system.h"

void *memcpy(void *restrict to, const void *restrict from, size_t size) {
    for (size_t at = 0; at < size; at++) ((char *)to)[at] = ((const char *)from)[at];
    return to;
}

void *memmove(void *to, const void *from, size_t size) {
    if (to < from)
        for (size_t at = 0; at < size; at++) ((char *)to)[at] = ((const char *)from)[at];
    else
        while (size--) ((char *)to)[size] = ((const char *)from)[size];
    return to;
}

void *memset(void *to, int byte, size_t size) {
    for (size_t at = 0; at < size; at++) ((char *)to)[at] = (char)byte;
    return to;
}

#if defined(__arm__)
/* Unwind tables name these routines, but nothing here throws. */
void __aeabi_unwind_cpp_pr0(void) {}
void __aeabi_unwind_cpp_pr1(void) {}
#endif
