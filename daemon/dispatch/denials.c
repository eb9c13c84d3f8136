#include "daemon/dispatch/denials.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/text.h"
#include "daemon/denials/blame.h"
#include "daemon/denials/policy_bans.h"
#include "daemon/dispatch/replan.h"
#include "daemon/dispatch/trial_queue.h"
#include "daemon/policy/names.h"
#include "proto/frame.h"

/* A client that holds a lease asks nothing, so only a timer can tell it that the date has changed.
 */
#define CLOCK_CHECK_MS 500

struct id_list {
    char (*ids)[DENIAL_ID_BYTES];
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
    denylist_follow_clock(&dispatcher->denylist, moment_now());
    return &dispatcher->denylist;
}

void denials_lift(struct dispatcher *dispatcher, const char *id, const char *by, const char *note)
{
    proving_forget(dispatcher, id);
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

static const struct override *find_by_hash(const struct registry *registry, const char *files_hash,
                                           const char *code_hash)
{
    for (size_t i = 0; i < registry->count; i++) {
        const struct override *override = registry->overrides[i];

        if (strcmp(override->hash, files_hash) == 0 || strcmp(override->code_hash, code_hash) == 0)
            return override;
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

/*
 * A live denial of format 1 has the hash of its override's folder, and not yet that of its code.
 * The code is that of an installed override, or else in the archive, which it blocks to read.
 */
static void link_to_code(struct dispatcher *dispatcher, bool may_block)
{
    struct denylist *list = &dispatcher->denylist;
    const struct indexed_denial *entry;
    struct id_list unlinked = {0};

    LIST_FOREACH (entry, &list->index.live, live_link) {
        if (!*entry->code_key)
            add_id(&unlinked, entry->id);
    }
    for (size_t i = 0; i < unlinked.count; i++) {
        Ovd__Denial *stored = store_get(list->store, unlinked.ids[i]), denial = *stored;
        const struct override *override =
            find_by_hash(dispatcher_registry(dispatcher), denial.override_hash, "");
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

void denials_link_to_code(struct dispatcher *dispatcher)
{
    link_to_code(dispatcher, false);
}

void denials_follow_policy(struct dispatcher *dispatcher)
{
    const struct live_policy_state *live = live_policy_state(dispatcher->policy);

    for (size_t i = 0; i < live->registry->count; i++) {
        const struct override *override = live->registry->overrides[i];

        if (override->backend == dispatcher->machine.backend)
            denial_index_expect(&dispatcher->denylist.index, override->name);
    }
    policy_bans_follow(denials_now(dispatcher), live->policy);
    apply_lifts(dispatcher);
    link_to_code(dispatcher, false);
}

static void on_clock_check(uv_timer_t *timer)
{
    struct dispatcher *dispatcher = timer->data;
    uint64_t serial = dispatcher->denylist.serial;

    if (denials_now(dispatcher)->serial != serial)
        dispatcher_wake(dispatcher);
}

/* The policy waits for the loop to run, by when events are kept. No request comes before that. */
static void on_first_turn(uv_timer_t *timer)
{
    denials_follow_policy(timer->data);
    uv_timer_start(timer, on_clock_check, CLOCK_CHECK_MS, CLOCK_CHECK_MS);
}

void denials_init(struct dispatcher *dispatcher)
{
    struct denylist *list = &dispatcher->denylist;

    denylist_open(list, moment_now());
    link_to_code(dispatcher, true);
    list->generation = &dispatcher->generation;
    uv_timer_init(dispatcher->loop, &dispatcher->clock_check);
    dispatcher->clock_check.data = dispatcher;
    uv_timer_start(&dispatcher->clock_check, on_first_turn, 0, 0);
    uv_unref((uv_handle_t *)&dispatcher->clock_check);
}

static const char *why_ban_is_foreign(const struct dispatcher *dispatcher, const struct ban *ban)
{
    const struct value_set *users = &ban->matcher.users;
    size_t user = 0;

    while (user < users->count && !names_is_uid(users->ranges[user].min))
        user++;
    if (user && user == users->count)
        return "a user that this machine lacks";
    for (int i = 0; i < dispatcher->machine.device_count; i++) {
        struct origin origin = dispatcher_origin(dispatcher, &dispatcher->machine.devices[i],
                                                 users->count ? (uid_t)users->ranges[user].min : 0);
        struct origin_values values = matcher_number_origin(&origin);

        if (matcher_takes_origin(&ban->matcher, &values))
            return NULL;
    }
    return "another device";
}

/* For a denial of this machine, and of this override's code. It asks no planner. */
static bool has_another_plan(struct dispatcher *dispatcher, const struct override *override,
                             const Ovd__Denial *denial)
{
    const struct device *device = dispatcher->machine.devices;
    const struct variant *variant;

    while (strcmp(device->model, denial->device_model) != 0)
        device++;
    return strcmp(override->hash, denial->override_hash) != 0 &&
           replan(dispatcher, override, device, denial, false, &variant) == REPLAN_CHANGED;
}

const char *denials_why_foreign(struct dispatcher *dispatcher, const Ovd__Denial *denial)
{
    const struct registry *registry = dispatcher_registry(dispatcher);
    const struct override *override = registry_find(registry, denial->override);
    const struct ban *ban =
        *denial->source ? policy_bans_find(&dispatcher->denylist, denial->id) : NULL;
    const char *why = ban ? why_ban_is_foreign(dispatcher, ban)
                          : denial_why_foreign(denial, &dispatcher->machine);
    const struct override *same_code =
        override && strcmp(override->code_hash, denial->code_hash) == 0
            ? override
            : find_by_hash(registry, "", denial->code_hash);

    if (why ||
        (same_code && !denial_is_ban(denial) && !has_another_plan(dispatcher, same_code, denial)))
        return why;
    if (!override)
        return "an override that is not installed";
    if (*denial->override_hash && strcmp(denial->override_hash, override->hash) != 0)
        return "another version of the override";
    return NULL;
}

struct verdict denials_blame(struct dispatcher *dispatcher, const struct suspect *suspect,
                             enum denylist_scope scope, const struct failure *failure)
{
    static const char *const REASONS[] = {REASONS_OF_DENIALS};

    dispatcher->counters.denials++;
    for (size_t i = 0; i < COUNTERS_REASON_COUNT; i++)
        dispatcher->counters.denials_by_reason[i] += strcmp(REASONS[i], failure->reason) == 0;
    archive_keep(&dispatcher->archive, suspect->override);
    dispatcher_wake(dispatcher);
    return blame_record(denials_now(dispatcher), suspect, scope, failure);
}
