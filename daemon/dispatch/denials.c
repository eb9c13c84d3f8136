#include "daemon/dispatch/denials.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/text.h"
#include "daemon/denials/auto_deny.h"
#include "daemon/denials/policy_bans.h"
#include "daemon/dispatch/guard_proofs.h"
#include "proto/frame.h"

/* A client with a lease sends no requests, so only a timer can notice that the date changed. */
#define CLOCK_CHECK_MS 500

struct id_list {
    char (*ids)[STORE_ID_BYTES];
    size_t count;
};

struct lift_search {
    const struct policy *policy;
    struct id_list found;
};

static void add_id(struct id_list *list, const char *id)
{
    /* The array is full whenever its count is a power of two. */
    if ((list->count & (list->count - 1)) == 0)
        list->ids = alloc_resize(list->ids, list->count ? 2 * list->count : 1, sizeof *list->ids);
    text_copy(list->ids[list->count++], sizeof *list->ids, id);
}

struct denylist *denials_now(struct dispatcher *dispatcher)
{
    denylist_follow_clock(&dispatcher->denylist, clock_reading_now());
    return &dispatcher->denylist;
}

void denials_lift(struct dispatcher *dispatcher, const char *id, const char *by, const char *note)
{
    Ovd__Denial *denial = store_get(dispatcher->denylist.store, id);
    char prefix[STORE_ID_BYTES];

    /* The class's proof has the same id. Without it, the override gets a new trial. */
    if (denial && denial->guard) {
        text_copy(prefix,
                  strcmp(denial->scope, "class") == 0 ? sizeof prefix : DENIAL_GROUP_DIGITS + 1,
                  id);
        guard_proofs_remove(dispatcher, denial->variant, prefix);
    } else {
        store_remove(dispatcher->proofs, id, true);
        dispatcher->proof_serial++;
    }
    frame_free(denial);
    denylist_remove(&dispatcher->denylist, id, by, note);
}

static void find_lifted(void *context, const char *id, const uint8_t *packed, size_t size)
{
    struct lift_search *search = context;
    const struct ban_list *lifts = policy_lift_list(search->policy);
    char override[OVERRIDE_NAME_BYTES];
    bool named = false;

    denial_index_read_override(packed, size, override);
    for (size_t i = 0; !named && i < lifts->count; i++)
        named = strcmp(lifts->entries[i].override, override) == 0;

    Ovd__Denial *denial = named ? ovd__denial__unpack(NULL, size, packed) : NULL;
    if (denial && denial_find_lift(denial, search->policy))
        add_id(&search->found, id);
    frame_free(denial);
}

static void apply_lifts(struct dispatcher *dispatcher)
{
    struct denylist *list = &dispatcher->denylist;
    struct lift_search search = {list->policy};

    if (policy_lift_list(list->policy)->count)
        store_visit(list->store, find_lifted, &search);
    for (size_t i = 0; i < search.found.count; i++) {
        Ovd__Denial *denial = store_get(list->store, search.found.ids[i]);
        const struct ban *lift = denial_find_lift(denial, list->policy);
        char *by = alloc_format("the policy, line %zu", lift->line);

        denials_lift(dispatcher, denial->id, by, lift->note);
        free(by);
        frame_free(denial);
    }
    free(search.found.ids);
}

static const struct override *find_by_hash(const struct registry *registry, const char *hash)
{
    for (size_t i = 0; i < registry->count; i++) {
        if (strcmp(registry->overrides[i]->hash, hash) == 0)
            return registry->overrides[i];
    }
    return NULL;
}

static struct override *load_archived(const struct dispatcher *dispatcher, const char *hash)
{
    char *folder = alloc_format("%s/%s", dispatcher->archive.folder, hash);
    struct override *override = NULL;
    struct error ignored;

    if (strspn(hash, "0123456789abcdef") == strlen(hash))
        override_load(folder, &override, &ignored);
    free(folder);
    return override;
}

void denials_link_to_code(struct dispatcher *dispatcher, bool may_block)
{
    struct denylist *list = &dispatcher->denylist;
    const struct indexed_denial *indexed;
    struct id_list unlinked = {0};

    LIST_FOREACH (indexed, &list->index.live, live_link) {
        if (!*indexed->code_key)
            add_id(&unlinked, indexed->id);
    }
    for (size_t i = 0; i < unlinked.count; i++) {
        Ovd__Denial *stored = store_get(list->store, unlinked.ids[i]), denial = *stored;
        const struct override *override =
            find_by_hash(dispatcher_registry(dispatcher), denial.override_hash);
        struct override *archived = NULL;

        if (!override && may_block)
            override = archived = load_archived(dispatcher, denial.override_hash);
        if (override && !*denial.code_hash) {
            denial.code_hash = (char *) override->code_hash;
            denylist_update(list, &denial);
        }
        override_free(archived);
        frame_free(stored);
    }
    free(unlinked.ids);
}

void denials_follow_policy(struct dispatcher *dispatcher)
{
    const struct live_policy_state *live = live_policy_state(dispatcher->policy);

    for (size_t i = 0; i < live->registry->count; i++) {
        const struct override *override = live->registry->overrides[i];

        if (override->backend == dispatcher->machine.backend)
            denial_index_expect(&dispatcher->denylist.index, override->name);
    }
    policy_bans_sync(denials_now(dispatcher), live->policy);
    apply_lifts(dispatcher);
    denials_link_to_code(dispatcher, false);
}

static void on_clock_check(uv_timer_t *timer)
{
    struct dispatcher *dispatcher = timer->data;
    uint64_t serial = dispatcher->denylist.serial;

    if (denials_now(dispatcher)->serial != serial)
        dispatcher_wake(dispatcher);
    if (LIST_EMPTY(&dispatcher->denylist.index.timed))
        uv_timer_stop(timer);
}

void denials_watch_clock(struct dispatcher *dispatcher)
{
    uv_timer_t *timer = &dispatcher->clock_check;

    if (!LIST_EMPTY(&dispatcher->denylist.index.timed) && !uv_is_active((uv_handle_t *)timer))
        uv_timer_start(timer, on_clock_check, CLOCK_CHECK_MS, CLOCK_CHECK_MS);
}

/*
 * The policy's bans are applied on the loop's first turn, because only then does the journal keep
 * their events. No request can come before that.
 */
static void on_first_turn(uv_timer_t *timer)
{
    denials_follow_policy(timer->data);
    denials_watch_clock(timer->data);
}

void denials_init(struct dispatcher *dispatcher)
{
    struct denylist *list = &dispatcher->denylist;

    denylist_open(list, clock_reading_now());
    denials_link_to_code(dispatcher, true);
    list->generation = &dispatcher->generation;
    uv_timer_init(dispatcher->loop, &dispatcher->clock_check);
    dispatcher->clock_check.data = dispatcher;
    uv_timer_start(&dispatcher->clock_check, on_first_turn, 0, 0);
    uv_unref((uv_handle_t *)&dispatcher->clock_check);
}

struct denial_brief denials_blame(struct dispatcher *dispatcher, const struct denial_target *target,
                                  enum denylist_scope scope, const struct failure *failure)
{
    static const char *const REASONS[] = {REASONS_OF_DENIALS};

    dispatcher->counters.denials++;
    for (size_t i = 0; i < COUNTERS_REASON_COUNT; i++)
        dispatcher->counters.denials_by_reason[i] += strcmp(REASONS[i], failure->reason) == 0;
    if (!target->guard)
        archive_save(&dispatcher->archive, target->override);
    dispatcher_wake(dispatcher);
    return auto_deny_record(denials_now(dispatcher), target, scope, failure);
}
