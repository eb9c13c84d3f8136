/* Times the installed overrides that could serve a call in place of the one being checked. */
#pragma once

#include "daemon/offline/offline_trial.h"

struct rivals {
    const struct registry *registry;
    /* By the override's place in the registry. Each is opened when it is first needed. */
    struct offline_build *builds[REGISTRY_MAX_OVERRIDES];
};

struct rival {
    const struct override *override; /* NULL if there is none */
    double kernel_us;
};

/*
 * The fastest override on this call, of those with the op and back end of `checked`, and under its
 * settings. One that declines or fails is left out, and so is the checked one itself.
 */
struct rival rivals_find_fastest(struct rivals *rivals, struct offline_trial *trial,
                                 const struct offline_build *checked, const struct call *call);

void rivals_close(struct rivals *rivals);
