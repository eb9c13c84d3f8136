/* What a client knows of its daemon without asking: its generation, and whether it answers. */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "client/lib/dial.h"

enum presence_state {
    PRESENCE_ANSWERING,
    PRESENCE_GONE,   /* asking fails at once, so it is tried now and then */
    PRESENCE_SILENT, /* asking would mean another wait, so the client knocks and looks back later */
};

struct presence {
    const _Atomic uint64_t *generation; /* mapped; NULL if it is not known */
    ino_t inode;                        /* of the file by that name when it was mapped, or 0 */
    uint64_t next_look_ns;

    enum presence_state state;
    uint64_t next_try_ns, generation_at_loss;
    int knock;
    char why[256];
};

void presence_init(struct presence *presence);
void presence_clear(struct presence *presence);

/* Maps the file that came with an enrolment. The caller keeps `fd`. */
int presence_watch(struct presence *presence, const struct dial_target *target, int fd,
                   struct error *err);

/* 0 if it is not known. */
uint64_t presence_generation(struct presence *presence, const struct dial_target *target,
                             uint64_t now_ns);

/* Whether to send a request now. Never waits. */
bool presence_may_ask(struct presence *presence, const struct dial_target *target, uint64_t now_ns);

/* Notes that a request failed for want of a daemon. */
void presence_lose(struct presence *presence, const struct error *why);
void presence_regain(struct presence *presence);

/* A forked child must not take its parent's answer. */
void presence_stop_knocking(struct presence *presence);
