#include "daemon/offline/rivals.h"

#include <stdlib.h>

#include "base/alloc.h"

static bool is_rival(const struct override *installed, const struct offline_build *checked)
{
    struct failure ignored;

    return installed->op == checked->override->op &&
           installed->backend == checked->override->backend &&
           strcmp(installed->path, checked->override->path) != 0 &&
           !trial_refuses_nondeterministic(installed, checked->settings, &ignored);
}

/* NULL if it cannot be opened. */
static struct offline_build *build_of(struct rivals *rivals, size_t index, struct ovd_target target)
{
    struct error ignored;

    if (!rivals->builds[index]) {
        struct offline_build *build = alloc_zeroed(1, sizeof *build);

        if (offline_build_open(build, rivals->registry->overrides[index], target, &ignored))
            free(build);
        else
            rivals->builds[index] = build;
    }
    return rivals->builds[index];
}

struct rival rivals_find_fastest(struct rivals *rivals, struct offline_trial *trial,
                                 const struct offline_build *checked, const struct call *call)
{
    struct rival best = {0};

    for (size_t i = 0; i < rivals->registry->count; i++) {
        struct offline_build *build = is_rival(rivals->registry->overrides[i], checked)
                                          ? build_of(rivals, i, checked->target)
                                          : NULL;
        struct build_result result;

        if (!build)
            continue;
        build->settings = checked->settings;
        offline_build_call(build, call, &result);
        if (build_result_can_launch(&result))
            offline_trial_run(trial, build, call, OFFLINE_TRIAL_TIMING_ONLY, &result);

        double kernel_us = trial->trial.record.timing.kernel_us;
        if (build_result_can_launch(&result) && (!best.override || kernel_us < best.kernel_us))
            best = (struct rival){build->override, kernel_us};
        build_result_free(&result);
    }
    return best;
}

void rivals_close(struct rivals *rivals)
{
    for (size_t i = 0; i < REGISTRY_MAX_OVERRIDES; i++) {
        if (rivals->builds[i])
            offline_build_close(rivals->builds[i]);
        free(rivals->builds[i]);
    }
}
