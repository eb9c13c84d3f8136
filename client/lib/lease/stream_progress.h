/*
 * Shows the watcher how far each CUDA stream has got with its leased kernels.
 *
 * The watcher cannot ask a stream: the job may have destroyed it, or be starting to capture it, and
 * a query would spoil the capture. So the launching thread records an event, a *mark*, behind its
 * launch, and the watcher asks only about those. A stream has stopped if its oldest mark stays
 * pending. None of this needs the client's lock.
 */
#pragma once

#include "client/lib/lease/stalls.h"

/* Past this, a stream takes the place of an idle one in its context, or else is not watched. */
#define STREAM_PROGRESS_STREAMS 256

/* Starts as zeros. */
struct stream_progress {
    struct watched_stream *_Atomic streams[STREAM_PROGRESS_STREAMS];
};

/* A launch on a stream that is not being captured. */
struct stream_launch {
    const struct lease *lease;
    void *stream;
    size_t record; /* the index of the lease's record in the ledger */
    bool timed;    /* these two are as in struct stalls */
    uint64_t limit_ms;
    uint64_t now_ns;

    struct watched_stream *watched; /* these two are set by stream_progress_enter */
    bool has_start_mark;
};

/* Call these two around the launch. Other launches on the stream wait meanwhile. */
void stream_progress_enter(struct stream_progress *progress, struct stream_launch *launch);
void stream_progress_leave(const struct stream_launch *launch);

/*
 * In place of those two, for work that is already queued, which can only ever be a suspect. It sets
 * `now_ns`. The default stream is never destroyed or captured, so there it leaves the mark to the
 * next poll, and needs no current context.
 */
void stream_progress_follow(struct stream_progress *progress, struct stream_launch *launch);

/* Asks the driver which marks have been passed. It blocks while the driver is locked. */
void stream_progress_poll(struct stream_progress *progress);

/*
 * A round of the watcher, `elapsed_ms` after the last. It never calls the driver. False if every
 * stream has been idle since that round.
 */
bool stream_progress_judge(struct stream_progress *progress, uint64_t elapsed_ms,
                           struct stalls *stalls);

/* Whether a launch is under way or a mark is pending, in a context that still works. */
bool stream_progress_is_busy(struct stream_progress *progress);

/* No other thread may be using it. A forked child must not destroy its parent's events. */
void stream_progress_clear(struct stream_progress *progress, bool destroy_events);
