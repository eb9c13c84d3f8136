/* Work that failed with nobody denied for it, and when a request may set it going again. */
#pragma once

#include "base/clock.h"
#include "base/text.h"
#include "daemon/common/failure.h"
#include "daemon/dispatch/choose.h"

#define SETBACK_FIRST_MS 1000
#define SETBACK_DOUBLINGS 6
#define SETBACK_LASTING_COUNT 3 /* so many in a row, and nobody waits for the next try */

/* All zeros means none. */
struct setback {
    uint64_t retry_ns;
    unsigned count;
    bool lasting;
    char detail[FAILURE_DETAIL_BYTES];
};

/* A failure with a reason comes here only from `explain`, which denies nothing: no need to wait. */
static inline void setback_record(struct setback *setback, const struct failure *failure)
{
    uint64_t wait_ms = (uint64_t)SETBACK_FIRST_MS << setback->count;

    setback->retry_ns = clock_after_ms(failure->reason ? 0 : wait_ms);
    setback->count += !failure->reason && setback->count < SETBACK_DOUBLINGS;
    setback->lasting = failure->lasting || setback->count >= SETBACK_LASTING_COUNT;
    text_copy(setback->detail, sizeof setback->detail, failure->detail);
}

/* By when the request came, so that no request tries the same thing twice. */
static inline bool setback_holds(const struct setback *setback, uint64_t request_started_ns)
{
    return setback->retry_ns > request_started_ns;
}

/* Of a candidate for which it holds. */
static inline enum candidate_state setback_state(const struct setback *setback)
{
    return setback->lasting ? CANDIDATE_BLOCKED : CANDIDATE_STALLED;
}
