/* Runs the code of an offline build in a trial process: on trial, or in an audit. Calls block. */
#pragma once

#include "daemon/children/trial.h"
#include "daemon/offline/offline_build.h"

struct offline_trial {
    struct executor executor;
    uint64_t seed;
    struct trial trial; /* its record is that of the last trial */
    /* These are set while something runs. */
    struct offline_build *build;
    struct build_result *result;
};

enum offline_trial_extent { OFFLINE_TRIAL_WHOLE, OFFLINE_TRIAL_TIMING_ONLY };

/* The tensors of a call. */
struct offline_data {
    int fd;                  /* a memfd; borrowed */
    uint64_t size;           /* of that */
    const uint64_t *offsets; /* in bytes, by operand */
};

void offline_trial_init(struct offline_trial *offline, enum backend backend,
                        const struct device *device, uint64_t seed);
void offline_trial_close(struct offline_trial *offline);

/*
 * Both take a result of `build` that can launch, and mark it as failed if the kernel does not pass.
 * They keep to the limits in the build's settings, but do not judge the kernel's speed.
 */
void offline_trial_run(struct offline_trial *offline, struct offline_build *build,
                       const struct call *call, enum offline_trial_extent extent,
                       struct build_result *result);
void offline_trial_audit(struct offline_trial *offline, struct offline_build *build,
                         const struct call *call, const struct offline_data *data,
                         struct build_result *result);
