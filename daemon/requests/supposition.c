#include "daemon/requests/supposition.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/text.h"

/* The settings left out only limit compiles and launches, and an explanation makes neither. */
static int read_settings(const Ovd__Settings *given, struct policy_settings *settings,
                         struct error *err)
{
    if (!given)
        return error_set(err, ERR_INVALID, "the supposition has no settings");
    *settings = policy_builtin_settings;
    settings->trial_memory_bytes = given->trial_memory_bytes;
    settings->max_local_bytes = given->max_local_bytes;
    settings->audit_ppm = given->audit_ppm;
    settings->audit_auto = given->audit_auto;
    settings->allow_ptx = given->allow_ptx;
    settings->allow_nondeterministic = given->allow_nondeterministic;
    settings->allow_slower = given->allow_slower;
    for (settings->run = 0; settings->run < RUN_MODE_COUNT; settings->run++) {
        if (strcmp(given->run, policy_run_words[settings->run]) == 0)
            return 0;
    }
    return error_set(err, ERR_INVALID, "'%.80s' is not a value of `run`", given->run);
}

static int add_candidate(struct supposition *made, const struct registry *registry,
                         const struct op *op, const char *name, struct error *err)
{
    const struct override *override = registry_find(registry, name);

    if (op_is_guard(op) && strcmp(name, op->name) == 0)
        made->settings.guard_count = 1;
    else if (override)
        made->use[made->settings.use_count++] = override;
    else
        return error_set(err, ERR_NOT_FOUND, "the daemon has no override '%.80s'", name);
    return 0;
}

int supposition_read(const struct client *client, const Ovd__Supposition *message,
                     const struct op *op, struct supposition **supposition, struct error *err)
{
    *supposition = NULL;
    if (!message)
        return 0;
    if (client_check_privilege(client, "suppose another policy", err))
        return err->code;
    if (message->n_use > REGISTRY_MAX_OVERRIDES)
        return error_set(err, ERR_LIMIT, "%zu candidates is over the limit of %d", message->n_use,
                         REGISTRY_MAX_OVERRIDES);

    const struct registry *registry = dispatcher_registry(client->server->dispatcher);
    struct supposition *made = alloc_zeroed(1, sizeof *made);
    int rc = read_settings(message->settings, &made->settings, err);
    for (size_t i = 0; !rc && i < message->n_use; i++)
        rc = add_candidate(made, registry, op, message->use[i], err);
    if (rc) {
        free(made);
        return rc;
    }
    text_copy_clean(made->rule, sizeof made->rule, message->rule);
    made->guard = op;
    made->settings.use_auto = false;
    made->settings.use = made->use;
    made->settings.guards = &made->guard;
    *supposition = made;
    return 0;
}
