#include "daemon/dispatch/known_call.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "proto/frame.h"

/* Scalars are left out: they seldom vary, and the comparison still tells them apart. */
static size_t bucket_of(const struct call *call)
{
    static const unsigned char KEY[crypto_shorthash_KEYBYTES];
    size_t bytes = (size_t)call->op->operand_count * sizeof(struct ovd_operand);
    uint64_t hash;

    crypto_shorthash((unsigned char *)&hash, (const unsigned char *)call->problem.operands, bytes,
                     KEY);
    return hash % DISPATCH_BUCKETS;
}

/* call_init zeroes a problem and it has no padding, so equal problems have equal bytes. */
static bool same_problem(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct ovd_problem)) == 0;
}

struct entry *entry_get(struct dispatcher *dispatcher, const struct call *call,
                        const struct device *device, uid_t user)
{
    size_t bucket = bucket_of(call);
    struct entry *entry;

    LIST_FOREACH (entry, &dispatcher->buckets[bucket], bucket_link) {
        if (entry->device == device && entry->user == user && entry->shape.op == call->op &&
            same_problem(&entry->problem, &call->problem)) {
            entry_hold(entry);
            return entry;
        }
    }
    entry = alloc_zeroed(1, sizeof *entry);
    entry->dispatcher = dispatcher;
    entry->references = 1;
    entry->device = device;
    entry->user = user;
    entry->problem = call->problem;
    entry->shape = shape_of(call);
    LIST_INSERT_HEAD(&dispatcher->buckets[bucket], entry, bucket_link);
    return entry;
}

void entry_hold(struct entry *entry)
{
    if (entry->references++ == 0) {
        TAILQ_REMOVE(&entry->dispatcher->unused, entry, unused_link);
        entry->dispatcher->unused_count--;
    }
}

static void evict(struct entry *entry)
{
    entry_hold(entry);
    LIST_REMOVE(entry, bucket_link);
    while (entry->attempts) {
        struct attempt *attempt = entry->attempts;
        entry->attempts = attempt->next;
        variant_release(attempt->variant);
        frame_free(attempt->proof);
        free(attempt->plan);
        free(attempt);
    }
    free(entry);
}

bool entry_evict_unused(struct dispatcher *dispatcher)
{
    if (!dispatcher->unused_count)
        return false;
    evict(TAILQ_FIRST(&dispatcher->unused));
    return true;
}

void entry_release(struct entry *entry)
{
    if (!entry || --entry->references)
        return;

    struct dispatcher *dispatcher = entry->dispatcher;
    if (dispatcher->unused_count == ENTRY_KEEP)
        evict(TAILQ_FIRST(&dispatcher->unused));
    TAILQ_INSERT_TAIL(&dispatcher->unused, entry, unused_link);
    dispatcher->unused_count++;
}

struct policy_match entry_match(struct entry *entry)
{
    const struct live_policy_state *live = live_policy_state(entry->dispatcher->policy);

    if (entry->policy_serial != live->serial + 1) {
        struct origin origin = dispatcher_origin(entry->dispatcher, entry->device, entry->user);

        entry->policy_serial = live->serial + 1;
        entry->match = policy_match(live->policy, &entry->shape, &origin);
    }
    return entry->match;
}

struct suspect entry_suspect(struct entry *entry, const struct variant *code)
{
    return (struct suspect){
        code->recipe.override, code->hash,    code->recipe.planner, &entry->dispatcher->machine,
        entry->device,         &entry->shape, &entry->problem,      entry_match(entry).settings};
}

struct attempt *entry_attempt(struct entry *entry, const struct override *override)
{
    struct attempt *attempt = entry->attempts;

    while (attempt && attempt->planning->planner.override != override)
        attempt = attempt->next;
    if (attempt)
        return attempt;

    attempt = alloc_zeroed(1, sizeof *attempt);
    attempt->entry = entry;
    attempt->planning = dispatcher_planning(entry->dispatcher, override);
    attempt->next = entry->attempts;
    entry->attempts = attempt;
    return attempt;
}
