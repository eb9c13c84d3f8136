/* The latest events, kept across restarts. */
#pragma once

#include "daemon/store/store.h"

#define JOURNAL_MAX_EVENTS 1024
#define JOURNAL_TEXT_BYTES 1024

struct journal {
    struct store *store;
    uint64_t serial; /* of the newest */
    unsigned count;
};

/* For one whose store has just been opened. From now on it keeps every event that is logged. */
void journal_begin(struct journal *journal);

/* Records that the daemon stops by choice, and keeps nothing after that. */
void journal_end(void);

/* The first event after that serial. The caller frees it with frame_free. NULL if there is none. */
Ovd__Event *journal_next(struct journal *journal, uint64_t after);
