#include "daemon/requests/suppose.h"

#include <stdlib.h>

#include "base/alloc.h"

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
    settings->allow_ptx = given->allow_ptx;
    settings->allow_nondeterministic = given->allow_nondeterministic;
    settings->allow_slower = given->allow_slower;
    for (settings->run = 0; settings->run < RUN_MODE_COUNT; settings->run++) {
        if (strcmp(given->run, policy_run_words[settings->run]) == 0)
            return 0;
    }
    return error_set(err, ERR_INVALID, "'%.80s' is not a value of `run`", given->run);
}

int suppose_read(const Ovd__Supposition *message, const struct registry *registry,
                 struct supposition **supposition, struct error *err)
{
    if (message->n_use > REGISTRY_MAX_OVERRIDES)
        return error_set(err, ERR_LIMIT, "%zu candidates is over the limit of %d", message->n_use,
                         REGISTRY_MAX_OVERRIDES);

    struct supposition *made = alloc_zeroed(1, sizeof *made);
    int rc = read_settings(message->settings, &made->settings, err);
    for (size_t i = 0; !rc && i < message->n_use; i++) {
        made->use[i] = registry_find(registry, message->use[i]);
        if (!made->use[i])
            rc = error_set(err, ERR_NOT_FOUND, "the daemon has no override '%.80s'",
                           message->use[i]);
    }
    if (rc) {
        free(made);
        return rc;
    }
    text_copy_clean(made->rule, sizeof made->rule, message->rule);
    made->settings.use_auto = false;
    made->settings.use = made->use;
    made->settings.use_count = message->n_use;
    *supposition = made;
    return 0;
}

void suppose_decide(const struct supposition *supposition, struct known_call *known,
                    uint64_t request_started_ns, struct decision *decision)
{
    struct policy_match real = known_call_match(known);

    if (supposition)
        known->match = (struct policy_match){supposition->rule, &supposition->settings};
    known->supposed = supposition != NULL;
    decide(known, request_started_ns, decision);
    known->supposed = false;
    known->match = real;
}
