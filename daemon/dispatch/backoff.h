/* The wait before retrying work that failed without a denial, as when the disk is full. */
#pragma once

#include "base/clock.h"
#include "base/text.h"
#include "daemon/common/failure.h"
#include "daemon/dispatch/choose.h"

#define BACKOFF_FIRST_MS 1000
#define BACKOFF_DOUBLINGS 6
#define BACKOFF_LASTING_COUNT 3 /* failures in a row, after which no request awaits a retry */

/* All zeros means that nothing has failed. */
struct backoff {
    uint64_t retry_ns;
    unsigned count;
    bool lasting;
    char detail[FAILURE_DETAIL_BYTES];
};

/*
 * A failure that has a reason is the override's fault. It gets here only from work that may not
 * deny, such as `explain`. It causes no wait, so that a real call retries at once and denies.
 */
static inline void backoff_record(struct backoff *backoff, const struct failure *failure)
{
    uint64_t wait_ms = (uint64_t)BACKOFF_FIRST_MS << backoff->count;

    backoff->retry_ns = clock_after_ms(failure->reason ? 0 : wait_ms);
    backoff->count += !failure->reason && backoff->count < BACKOFF_DOUBLINGS;
    backoff->lasting = failure->lasting || backoff->count >= BACKOFF_LASTING_COUNT;
    text_copy(backoff->detail, sizeof backoff->detail, failure->detail);
}

/*
 * Compares the retry time with the request's arrival, not with the present. So a request never
 * retries work that failed while it waited.
 */
static inline bool backoff_is_active(const struct backoff *backoff, uint64_t request_started_ns)
{
    return backoff->retry_ns > request_started_ns;
}

/* The state of a candidate whose backoff is active. */
static inline enum candidate_state backoff_state(const struct backoff *backoff)
{
    return backoff->lasting ? CANDIDATE_BLOCKED : CANDIDATE_STALLED;
}
