/* Holds the trial of what a workshop has built, and judges it by the workshop's settings. */
#pragma once

#include "daemon/children/trial.h"
#include "daemon/offline/offline_build.h"

struct tryout {
    struct workshop *workshop;
    struct executor executor;
    struct trial trial;
    struct product *product;
};

void tryout_init(struct tryout *tryout, struct workshop *workshop, const struct device *device);
void tryout_close(struct tryout *tryout);

/* Blocks, and may reject the product. If its results were right, sets *record even so. */
void tryout_hold(struct tryout *tryout, const struct call *call, struct product *product,
                 struct trial_record *record);
