#include "daemon/dispatch/known_call.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/array.h"
#include "proto/frame.h"

struct key {
    const struct call *call;
    const struct device *device;
    uid_t user;
};

/* Scalars are left out of the hash: they seldom vary, and `matches` still tells them apart. */
static uint64_t hash_of(const struct call *call)
{
    static const unsigned char KEY[crypto_shorthash_KEYBYTES];
    size_t bytes = (size_t)call->op->operand_count * sizeof(struct ovd_operand);
    uint64_t hash;

    crypto_shorthash((unsigned char *)&hash, (const unsigned char *)call->problem.operands, bytes,
                     KEY);
    return hash;
}

/* call_init zeroes a problem and it has no padding, so equal problems have equal bytes. */
static bool same_problem(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct ovd_problem)) == 0;
}

static bool matches(const struct lru_item *item, const void *wanted)
{
    const struct known_call *known = CONTAINER_OF(item, struct known_call, item);
    const struct key *key = wanted;

    return known->device == key->device && known->user == key->user &&
           known->shape.op == key->call->op && same_problem(&known->problem, &key->call->problem);
}

struct known_call *known_call_get(struct dispatcher *dispatcher, const struct call *call,
                                  const struct device *device, uid_t user)
{
    uint64_t hash = hash_of(call);
    struct lru_item *item =
        lru_table_find(&dispatcher->known_calls, hash, matches, &(struct key){call, device, user});
    struct known_call *known;

    if (item) {
        known = CONTAINER_OF(item, struct known_call, item);
    } else {
        known = alloc_zeroed(1, sizeof *known);
        known->dispatcher = dispatcher;
        known->device = device;
        known->user = user;
        known->problem = call->problem;
        known->shape = shape_of(call);
        lru_table_add_newest(&dispatcher->known_calls, &known->item, hash);
    }
    known_call_hold(known);
    return known;
}

void known_call_hold(struct known_call *known)
{
    lru_table_pin(&known->dispatcher->known_calls, &known->item);
}

void known_call_release(struct known_call *known)
{
    struct dispatcher *dispatcher = known->dispatcher;

    lru_table_unpin(&dispatcher->known_calls, &known->item);
    if (dispatcher->known_calls.count > KNOWN_CALL_MAX_UNUSED)
        known_call_evict_unused(dispatcher);
}

bool known_call_evict_unused(struct dispatcher *dispatcher)
{
    struct lru_item *oldest = lru_table_oldest(&dispatcher->known_calls);

    if (!oldest)
        return false;

    struct known_call *known = CONTAINER_OF(oldest, struct known_call, item);
    lru_table_remove(&dispatcher->known_calls, oldest);
    while (known->candidates) {
        struct call_candidate *candidate = known->candidates;
        known->candidates = candidate->next;
        variant_release(candidate->variant);
        frame_free(candidate->proof);
        free(candidate->plan);
        free(candidate);
    }
    free(known);
    return true;
}

struct policy_match known_call_match(struct known_call *known)
{
    const struct live_policy_state *live = live_policy_state(known->dispatcher->policy);

    if (known->policy_serial != live->serial + 1) {
        struct origin origin = dispatcher_origin(known->dispatcher, known->device, known->user);

        known->policy_serial = live->serial + 1;
        known->match = policy_match(live->policy, &known->shape, &origin);
    }
    return known->match;
}

struct denial_target known_call_target(struct known_call *known, const struct variant *code)
{
    return (struct denial_target){code->recipe.override, code->hash,
                                  code->recipe.planner,  &known->dispatcher->machine,
                                  known->device,         &known->shape,
                                  &known->problem,       known_call_match(known).settings};
}

static struct override_planner *get_planner(struct dispatcher *dispatcher,
                                            const struct override *override)
{
    struct override_planner *planner;

    LIST_FOREACH (planner, &dispatcher->planners, link) {
        if (planner->process.override == override)
            return planner;
    }
    planner = alloc_zeroed(1, sizeof *planner);
    planner->code = variant_get(dispatcher, &(struct compile_recipe){override, .planner = true});
    planner_init(&planner->process, dispatcher->loop, override, dispatcher->idle_exit_ms);
    LIST_INSERT_HEAD(&dispatcher->planners, planner, link);
    return planner;
}

struct call_candidate *known_call_candidate(struct known_call *known,
                                            const struct override *override)
{
    struct call_candidate *candidate = known->candidates;

    while (candidate && candidate->override != override)
        candidate = candidate->next;
    if (candidate)
        return candidate;

    candidate = alloc_zeroed(1, sizeof *candidate);
    candidate->known = known;
    candidate->override = override;
    candidate->planner = get_planner(known->dispatcher, override);
    candidate->next = known->candidates;
    known->candidates = candidate;
    return candidate;
}
