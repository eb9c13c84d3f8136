/* The journal: the latest events, stored so that they survive restarts. */
#pragma once

#include "daemon/store/store.h"

#define JOURNAL_MAX_EVENTS 1024
#define JOURNAL_TEXT_BYTES 1024

struct journal {
    struct store *store;
    uint64_t serial; /* of the newest event */
    unsigned count;
};

/*
 * Starts recording each log_event in journal->store, which must be open. Logs a crash event if the
 * last daemon recorded no stop.
 */
void journal_begin(struct journal *journal);

/* Records a clean stop, and stops recording events. */
void journal_end(void);

/* The first event whose serial follows `after`, or NULL. The caller frees it with frame_free. */
Ovd__Event *journal_next(struct journal *journal, uint64_t after);
