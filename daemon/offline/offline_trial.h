/* Runs the trial of an offline build's code, and judges it by that build's policy settings. */
#pragma once

#include "daemon/children/trial.h"
#include "daemon/offline/offline_build.h"

struct offline_trial {
    struct offline_build *build;
    struct executor executor;
    struct trial trial;
    struct build_result *result;
};

void offline_trial_init(struct offline_trial *offline, struct offline_build *build,
                        const struct device *device);
void offline_trial_close(struct offline_trial *offline);

/*
 * Blocks until the trial ends, and marks `result` as failed if the override does not pass. It sets
 * *record if the kernel was correct, even if the policy then refuses it.
 */
void offline_trial_run(struct offline_trial *offline, const struct call *call,
                       struct build_result *result, struct trial_record *record);
