#include "daemon/dispatch/foreign_denial.h"

#include "daemon/denials/policy_bans.h"
#include "daemon/dispatch/replan.h"
#include "daemon/policy/names.h"

static const struct override *find_by_code(const struct registry *registry, const char *code_hash)
{
    for (size_t i = 0; i < registry->count; i++) {
        if (strcmp(registry->overrides[i]->code_hash, code_hash) == 0)
            return registry->overrides[i];
    }
    return NULL;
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

        if (matcher_accepts_origin(&ban->matcher, &values))
            return NULL;
    }
    return "another device";
}

/*
 * Whether the denied call is known to have another plan today. The denial must be for a device of
 * this machine and for this override's code. No planner is asked.
 */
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

const char *foreign_denial_why(struct dispatcher *dispatcher, const Ovd__Denial *denial)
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
            : find_by_code(registry, denial->code_hash);

    if (why || (!override && denial_is_of_guard(denial)) ||
        (same_code && !denial_is_ban(denial) && !has_another_plan(dispatcher, same_code, denial)))
        return why;
    if (!override)
        return "an override that is not installed";
    if (*denial->override_hash && strcmp(denial->override_hash, override->hash) != 0)
        return "another version of the override";
    return NULL;
}
