/*
 * The queue for the trials of guards. A client runs such a trial itself, while it has the device's
 * turn. A device has one trial at a time. When guards and overrides both wait, they alternate.
 */
#pragma once

#include "daemon/dispatch/guard_call.h"

/* A connection has at most one. */
struct guard_turn {
    TAILQ_ENTRY(guard_turn) link;
    uint64_t holder; /* the connection's serial */
    struct guard_call call;
    enum {
        TURN_ASKING,  /* a request waits for it */
        TURN_PAUSED,  /* that request has timed out, and the place is kept for the next */
        TURN_RUNNING, /* the client holds the trial */
    } state;
    uint64_t until_ns; /* when it lapses; CLOCK_NEVER while asking */
    /* The rest are set once it is running. */
    uint64_t started_ns;
    uint64_t timeout_ms; /* the longer of the policy's two */
};

void guard_turns_init(struct dispatcher *dispatcher);

/* The connection's turn, or NULL. It is valid until control returns to the loop, or it ends. */
struct guard_turn *guard_turns_find(const struct dispatcher *dispatcher, uint64_t holder);

/* A turn for the call's class, a running one if there is any. NULL if there is none. */
const struct guard_turn *guard_turns_of_class(const struct dispatcher *dispatcher,
                                              const struct guard_call *call);

/* Puts the connection in the queue as TURN_ASKING. If it is paused there, it keeps its place. */
int guard_turns_join(struct dispatcher *dispatcher, uint64_t holder, const struct guard_call *call,
                     struct error *err);

/* For a turn that is asking. True if the device was free for it, so that it is now running. */
bool guard_turns_start(struct dispatcher *dispatcher, struct guard_turn *turn,
                       const struct policy_settings *settings);
void guard_turns_pause(struct dispatcher *dispatcher, struct guard_turn *turn);

/* Has the connection's running turn last this long from now. */
int guard_turns_extend(struct dispatcher *dispatcher, uint64_t holder, uint64_t duration_ms,
                       struct error *err);

/* Ends the connection's turn, in any state. Does nothing if it has none. */
void guard_turns_end(struct dispatcher *dispatcher, uint64_t holder);

/* Sets the flag of each device on which no override's trial may start. */
void guard_turns_reserve(const struct dispatcher *dispatcher, bool reserved[MACHINE_MAX_DEVICES]);
