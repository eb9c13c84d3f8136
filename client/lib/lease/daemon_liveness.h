/*
 * What a client can tell about its daemon without waiting for it: the current generation, and
 * whether it is answering. proto/generation.h describes the generation page and file.
 */
#pragma once

#include "client/lib/endpoint.h"
#include "proto/generation.h"

enum daemon_liveness_state {
    DAEMON_ANSWERING,
    DAEMON_GONE,   /* requests fail at once, so one is tried now and then */
    DAEMON_SILENT, /* requests time out, so none is sent until a probe is answered */
};

struct daemon_liveness {
    const struct generation_page *page; /* mapped; NULL if the generation is not known */
    int file;                           /* the generation file, while there is a page */
    uint64_t last_check_ns;             /* of that file */

    enum daemon_liveness_state state;
    uint64_t next_try_ns, generation_at_try;
    int probe;     /* a socket from endpoint_probe, or -1 */
    char why[256]; /* the last failure's message */
};

void daemon_liveness_init(struct daemon_liveness *liveness);
void daemon_liveness_clear(struct daemon_liveness *liveness);

/*
 * Maps `page`, the generation page, which the caller keeps. If it succeeds, it takes `file`, the
 * generation file.
 */
int daemon_liveness_watch(struct daemon_liveness *liveness, int file, int page, struct error *err);

/* The current generation, or 0 if it is not known, as when another daemon has started. */
uint64_t daemon_liveness_generation(struct daemon_liveness *liveness,
                                    const struct endpoint *endpoint, uint64_t now_ns);

/* Whether the last try failed, and the next is not due. */
bool daemon_liveness_is_backing_off(const struct daemon_liveness *liveness, uint64_t now_ns);

/* Whether to send a request now. Never waits. */
bool daemon_liveness_may_ask(struct daemon_liveness *liveness, const struct endpoint *endpoint,
                             uint64_t now_ns);

/* Each notes how a request ended: with no daemon to answer it, or with an answer. */
void daemon_liveness_note_failure(struct daemon_liveness *liveness, const struct error *why);
void daemon_liveness_note_answer(struct daemon_liveness *liveness);

/* A forked child calls this, so that it cannot read the answer to its parent's probe. */
void daemon_liveness_close_probe(struct daemon_liveness *liveness);
