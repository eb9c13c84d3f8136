#include "daemon/dispatch/guard_backoffs.h"

#include <stdlib.h>

#include "base/alloc.h"

/* A failure this long after the time for its retry starts again from the shortest wait. */
#define FORGET_NS (600000 * NS_PER_MS)

/* A new policy ends a backoff, because it may allow the memory that the trial lacked. */
static bool is_stale(const struct dispatcher *dispatcher, const struct guard_backoff *entry)
{
    return entry->policy_serial != live_policy_state(dispatcher->policy)->serial ||
           clock_now_ns() > entry->backoff.retry_ns + FORGET_NS;
}

static struct guard_backoff *find(const struct dispatcher *dispatcher,
                                  const struct guard_call *call)
{
    struct guard_backoff *entry;

    TAILQ_FOREACH (entry, &dispatcher->guard_backoffs, link) {
        if (entry->call.user == call->user && strcmp(entry->call.class_id, call->class_id) == 0)
            break;
    }
    return entry;
}

/* Takes the user's oldest entry off the list if the user has too many, or else makes a new one. */
static struct guard_backoff *take_entry(struct dispatcher *dispatcher, uid_t user)
{
    struct guard_backoff *entry, *oldest = NULL;
    size_t count = 0;

    TAILQ_FOREACH (entry, &dispatcher->guard_backoffs, link) {
        if (entry->call.user == user && !count++)
            oldest = entry;
    }
    if (count < GUARD_BACKOFFS_MAX_PER_USER)
        return alloc_zeroed(1, sizeof *entry);
    TAILQ_REMOVE(&dispatcher->guard_backoffs, oldest, link);
    return oldest;
}

void guard_backoffs_record(struct dispatcher *dispatcher, const struct guard_call *call,
                           const struct failure *failure)
{
    struct guard_backoff *entry = find(dispatcher, call);
    struct backoff backoff = {0};

    if (entry && !is_stale(dispatcher, entry))
        backoff = entry->backoff;
    backoff_record(&backoff, failure);
    if (entry)
        TAILQ_REMOVE(&dispatcher->guard_backoffs, entry, link);
    else
        entry = take_entry(dispatcher, call->user);
    *entry = (struct guard_backoff){.call = *call,
                                    .created = time(NULL),
                                    .policy_serial = live_policy_state(dispatcher->policy)->serial,
                                    .backoff = backoff};
    TAILQ_INSERT_TAIL(&dispatcher->guard_backoffs, entry, link);
}

const struct backoff *guard_backoffs_find(const struct dispatcher *dispatcher,
                                          const struct guard_call *call)
{
    const struct guard_backoff *entry = find(dispatcher, call);

    if (entry && !is_stale(dispatcher, entry) &&
        guard_call_tokens(call) >= guard_call_tokens(&entry->call))
        return &entry->backoff;
    return NULL;
}

void guard_backoffs_forget(struct dispatcher *dispatcher, const struct guard_call *call)
{
    struct guard_backoff *entry = find(dispatcher, call);

    if (entry && guard_call_tokens(call) >= guard_call_tokens(&entry->call)) {
        TAILQ_REMOVE(&dispatcher->guard_backoffs, entry, link);
        free(entry);
    }
}
