/* What a client knows of its daemon without asking: its generation, and whether it answers. */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "client/lib/endpoint.h"
#include "proto/generation.h"

enum presence_state {
    PRESENCE_ANSWERING,
    PRESENCE_GONE,   /* asking fails at once, so it is tried now and then */
    PRESENCE_SILENT, /* asking would mean another wait, so the client knocks and looks back later */
};

struct presence {
    const struct generation_page *page; /* mapped; NULL if the generation is not known */
    int file;                           /* the generation file, while there is a page */
    uint64_t last_look_ns;

    enum presence_state state;
    uint64_t next_try_ns, generation_at_loss;
    int knock;
    char why[256];
};

void presence_init(struct presence *presence);
void presence_clear(struct presence *presence);

/*
 * Takes `file`, the generation file, if it succeeds. The caller keeps `page`, which is negative
 * if the daemon has none.
 */
int presence_watch(struct presence *presence, int file, int page, struct error *err);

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
