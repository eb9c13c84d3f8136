/*
 * Memory that the supervisor shares with one executor.
 *
 * It shows the executor's progress, so that a launch costs no message: the supervisor looks only
 * when a deadline passes or the executor dies, to learn whose code was running and since when.
 *
 * It also has two trays, a short cut past the socket. A side opens its tray only while it is
 * polling, and whoever finds a tray closed uses the socket, so nobody sleeps on a tray.
 */
#pragma once

#include <stdatomic.h>

#include "daemon/children/executor/task.h"

enum phase { PHASE_OTHER, PHASE_LOADING, PHASE_KERNEL, PHASE_CROWDED };

/* Beside a trial's neighbour, a kernel has this many of its deadlines, and this much more. */
#define CROWDED_DEADLINES 4
#define CROWDED_ALLOWANCE_MS 100

#define DESK_PHASE_MASK UINT64_C(3)

struct tray {
    _Atomic uint64_t state;
};

/* The task lies between the trays, so that each side polls a cache line of its own. */
struct desk {
    struct tray tasks; /* the executor's */
    struct task task;
    struct tray results; /* the supervisor's; only for a run, audit or restore that succeeded */
    double kernel_us;
    _Atomic uint64_t progress; /* the time in ns, with the phase in its two low bits */
    /* DESK_UNTOUCHED, from the supervisor, until the executor may write the task's outputs. */
    _Atomic uint64_t outputs;
};

/* Values that a wild write is not likely to hit on. */
#define TRAY_OPEN UINT64_C(0x6f76645f6f70656e)
#define TRAY_FULL UINT64_C(0x6f76645f66756c6c)
#define DESK_UNTOUCHED UINT64_C(0x6f76645f73616d65)

static inline void tray_open(struct tray *tray)
{
    tray->state = TRAY_OPEN;
}

/* Write the contents first. False if the tray is not open. */
static inline bool tray_fill(struct tray *tray)
{
    uint64_t expected = TRAY_OPEN;

    return atomic_compare_exchange_strong(&tray->state, &expected, TRAY_FULL);
}

static inline bool tray_is_full(const struct tray *tray)
{
    return tray->state == TRAY_FULL;
}

/* True if it had been filled, even at the last moment. */
static inline bool tray_close(struct tray *tray)
{
    return atomic_exchange(&tray->state, 0) == TRAY_FULL;
}
