/* What the workshop found for one call, as a message. */
#pragma once

#include "daemon/children/ptxas_report.h"
#include "daemon/children/trial.h"
#include "daemon/offline/offline_build.h"
#include "daemon/policy/wire.h"
#include "offline.pb-c.h"

#define REPORT_MAX_KERNELS 32

/* Room for the message's parts. It starts as zeros. */
struct shape_report {
    Ovd__ShapeReport message;
    struct trial_record record; /* its owner sets this, if a trial found the results right */
    struct wire_shape shape;
    char defines[OVD_MAX_DEFINES][64], *define_list[OVD_MAX_DEFINES];
    struct kernel_resources resources[REPORT_MAX_KERNELS];
    Ovd__KernelReport kernels[REPORT_MAX_KERNELS], *kernel_list[REPORT_MAX_KERNELS];
    Ovd__Proof proof;
};

/* Fills in the message, which borrows from `product`. */
void report_shape(struct shape_report *report, const struct override *override,
                  const struct call *call, struct product *product);
