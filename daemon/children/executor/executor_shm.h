/*
 * Memory that the supervisor shares with one executor process. It has two uses.
 *
 * The executor records in it what it is running, and since when, so that a launch costs no message.
 * The supervisor reads that only when a deadline passes or the executor dies.
 *
 * It also holds two mailboxes, which carry tasks and results faster than the socket does. A
 * receiver keeps its mailbox open only while it polls. A sender that finds it closed uses the
 * socket, so nobody ever has to be woken for a mailbox.
 */
#pragma once

#include <stdatomic.h>

#include "daemon/children/executor/task.h"

/* What the executor is doing. In every phase but PHASE_OTHER, a kernel's code may be running. */
enum phase { PHASE_OTHER, PHASE_LOADING, PHASE_KERNEL, PHASE_DISTURBED };

/*
 * A trial also disturbs a kernel, as with a neighbour that competes for the device. The kernel then
 * gets this multiple of its launch timeout, plus this allowance.
 */
#define DISTURBED_TIMEOUT_FACTOR 4
#define DISTURBED_ALLOWANCE_MS 100

#define SHM_PHASE_MASK UINT64_C(3)

struct mailbox {
    _Atomic uint64_t state;
};

/* The task lies between the mailboxes, so that each side polls a cache line of its own. */
struct executor_shm {
    struct mailbox tasks; /* the executor polls this */
    struct task task;
    /* The supervisor polls this. It reports only a run, audit or restore that succeeded. */
    struct mailbox results;
    double kernel_us;
    _Atomic uint64_t progress; /* when the phase began, in ns, with the phase in the low bits */
    /*
     * The supervisor sets this to SHM_OUTPUTS_UNTOUCHED before a task. The executor clears it
     * before anything may write the task's outputs.
     */
    _Atomic uint64_t outputs;
};

/* Magic values, which a faulty kernel's stray write is unlikely to produce. */
#define MAILBOX_OPEN UINT64_C(0x6f76645f6f70656e)
#define MAILBOX_FULL UINT64_C(0x6f76645f66756c6c)
#define SHM_OUTPUTS_UNTOUCHED UINT64_C(0x6f76645f73616d65)

static inline void mailbox_open(struct mailbox *mailbox)
{
    mailbox->state = MAILBOX_OPEN;
}

/* Marks the mailbox as full, after the caller has written the contents. False if it is not open. */
static inline bool mailbox_fill(struct mailbox *mailbox)
{
    uint64_t expected = MAILBOX_OPEN;

    return atomic_compare_exchange_strong(&mailbox->state, &expected, MAILBOX_FULL);
}

static inline bool mailbox_is_full(const struct mailbox *mailbox)
{
    return mailbox->state == MAILBOX_FULL;
}

/* Closes the mailbox. True if it was filled, even at the last moment. */
static inline bool mailbox_close(struct mailbox *mailbox)
{
    return atomic_exchange(&mailbox->state, 0) == MAILBOX_FULL;
}
