/* Threads: POSIX ones where the process has them, and bare kernel threads in `poem-run`, which has no C library. */
#pragma once

#include <stdatomic.h>

#include "system.h"

/* A static link takes nothing from a library for a weak reference, so the archive's copy has these made strong. */
__attribute__((weak, visibility("default"))) int pthread_create(uintptr_t *, const void *, void *(*)(void *), void *),
    pthread_join(uintptr_t, void **), sigfillset(void *);

enum { FUTEX_WAIT = 0, FUTEX_WAKE = 1, FUTEX_PRIVATE = 128, SIG_BLOCK = 0, SIG_SETMASK = 2, STACK_BYTES = 2 << 20 };
/* CLONE_VM, FS, FILES, SIGHAND, THREAD, SYSVSEM and CHILD_CLEARTID. */
enum { CLONE_FLAGS = 0x100 | 0x200 | 0x400 | 0x800 | 0x10000 | 0x40000 | 0x200000 };

typedef struct {
    uintptr_t posix;
    char *stack;
    atomic_int alive; /* the kernel clears this when a bare thread ends */
} thread;

static void futex(atomic_int *word, int operation, int value) {
    system_call(SYS_FUTEX, (long)word, operation, value, 0, 0);
}

/* Starts a kernel thread, which finds a function and its argument on top of its stack, calls it, and exits. */
long poem_model_clone(long flags, void *stack, long unused, atomic_int *alive);
ASSEMBLY_FUNCTION(poem_model_clone,
                  /* x86-64 */
                  "mov %rcx, %r10; mov $56, %eax; syscall; test %eax, %eax; jz 1f; ret\n"
                  "1: pop %rax; pop %rdi; call *%rax; mov $60, %eax; syscall",
                  /* AArch64 */
                  "mov x4, x3; mov x8, 220; svc 0; cbz x0, 1f; ret\n"
                  "1: ldp x1, x0, [sp]; blr x1; mov x8, 93; svc 0",
                  /* ARMv7 */
                  "push {r4, r7}; mov r4, r3; mov r7, #120; svc 0; cmp r0, #0; beq 1f; pop {r4, r7}; bx lr\n"
                  "1: ldr r1, [sp]; ldr r0, [sp, #4]; blx r1; mov r7, #1; svc 0");

/* On failure the thread is left empty, and `join_thread` does nothing. It inherits a mask that blocks the program's
 * signals, but not its own faults (4, 7, 8 and 11), nor those that the C library keeps for `setuid` and leaves out. */
static void start_thread(thread *self, void *(*body)(void *), void *argument) {
    uint64_t blocked[16] = {-1}, before;
    if (sigfillset) sigfillset(blocked);
    *blocked &= ~(1 << 3 | 1 << 6 | 1 << 7 | 1 << 10);
    system_call(SYS_SIGPROCMASK, SIG_BLOCK, (long)blocked, (long)&before, sizeof before, 0);
    *self = (thread){0};
    if (pthread_create && pthread_join) {
        if (pthread_create(&self->posix, NULL, body, argument)) self->posix = 0;
    } else if ((self->stack = map(STACK_BYTES, -1))) {
        void **top = (void **)(self->stack + STACK_BYTES - 16);
        top[0] = (void *)body, top[1] = argument, self->alive = 1;
        if (poem_model_clone(CLONE_FLAGS, top, 0, &self->alive) < 0) self->alive = 0;
    }
    system_call(SYS_SIGPROCMASK, SIG_SETMASK, (long)&before, 0, sizeof before, 0);
}

static void join_thread(thread *self) {
    if (self->posix) pthread_join(self->posix, NULL);
    while (self->alive) futex(&self->alive, FUTEX_WAIT, 1);
    if (self->stack) unmap(self->stack, STACK_BYTES);
}
