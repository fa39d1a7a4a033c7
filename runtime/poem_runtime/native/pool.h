/* Workers that last as long as a context. They spin briefly between stages and then sleep.
 *
 * Part i of a job is offered to worker i, which keeps that part's memory in one core's cache. The caller does part 0,
 * then takes back any offer not yet accepted. So a job never waits for a worker that is asleep, descheduled or missing.
 */
#pragma once

#include "threads.h"

/* A few tens of microseconds, far shorter than the gap between scans. During a call, a thread outlasts a serial stage
 * or a slower partner, since waking it would take as long as many a stage. */
enum { SPINS = 3000, SPINS_DURING_CALL = 30000 };
/* A worker's state. AWAITED is RUNNING with the caller asleep. */
enum { IDLE, ASLEEP, OFFERED, RUNNING, AWAITED, STOPPED };

typedef struct pool pool;

typedef struct {
    _Alignas(64) atomic_int state;
    int32_t part;
    pool *owner;
    thread handle;
} worker;

struct pool {
    void (*task)(void *job, int32_t part);
    void *job;
    worker *workers; /* for parts 1 and up */
    int32_t count;
    atomic_bool calling;
    long process; /* the one that started the workers; a forked child has none of them */
};

static void relax(void) { __asm__ volatile(BY_ARCHITECTURE("pause", "isb", "isb")); }

static bool change(worker *self, int from, int to) { return atomic_compare_exchange_strong(&self->state, &from, to); }

/* Return when the state is no longer `state`, marking it as `sleeping` before going to sleep. */
static void wait_while(worker *self, int state, int sleeping) {
    for (int spin = 0; spin < (self->owner->calling ? SPINS_DURING_CALL : SPINS); spin++, relax()) {
        if (self->state != state) return;
        /* The awaited thread may be on this very core. */
        if (spin % 256 == 64) system_call(SYS_SCHED_YIELD, 0, 0, 0, 0, 0);
    }
    if (change(self, state, sleeping))
        while (self->state == sleeping) futex(&self->state, FUTEX_WAIT | FUTEX_PRIVATE, sleeping);
}

static void announce(worker *self, int state) {
    int before = atomic_exchange(&self->state, state);
    if (before == ASLEEP || before == AWAITED) futex(&self->state, FUTEX_WAKE | FUTEX_PRIVATE, 2);
}

static void *serve(void *argument) {
    worker *self = argument;
    while (self->state != STOPPED) {
        if (change(self, OFFERED, RUNNING)) {
            self->owner->task(self->owner->job, self->part);
            announce(self, IDLE);
        }
        wait_while(self, IDLE, ASLEEP);
    }
    return NULL;
}

static long this_process(void) { return system_call(SYS_GETPID, 0, 0, 0, 0, 0); }

/* Start the workers, unless this process already has them. */
static void wake_pool(pool *self) {
    if (!self->count || self->process == this_process()) return;
    self->process = this_process();
    for (int32_t index = 0; index < self->count; index++) {
        worker *member = &self->workers[index];
        *member = (worker){.state = IDLE, .part = index + 1, .owner = self};
        start_thread(&member->handle, serve, member);
    }
}

static void run_on_pool(pool *self, void (*task)(void *, int32_t), void *job) {
    worker *end = self->workers + self->count;
    self->task = task;
    self->job = job;
    for (worker *member = self->workers; member < end; member++) announce(member, OFFERED);
    task(job, 0);
    for (worker *member = self->workers; member < end; member++)
        if (change(member, OFFERED, IDLE)) task(job, member->part);
    for (worker *member = self->workers; member < end; member++) wait_while(member, RUNNING, AWAITED);
}

static void stop_pool(pool *self) {
    if (self->process != this_process()) return;
    for (int32_t index = 0; index < self->count; index++) {
        announce(&self->workers[index], STOPPED);
        join_thread(&self->workers[index].handle);
    }
}
