/* The part of `ovctl override check`'s report that covers one call. */
#pragma once

#include "daemon/children/ptxas_report.h"
#include "daemon/children/trial.h"
#include "daemon/offline/offline_build.h"
#include "daemon/policy/to_proto.h"
#include "offline.pb-c.h"

#define REPORT_MAX_KERNELS 32

/* A ShapeReport, and the storage that it points into. Starts as zeros. */
struct shape_report {
    Ovd__ShapeReport message;
    struct trial_record record; /* the caller sets this, if a trial found the kernel correct */
    struct proto_shape shape;
    char defines[OVD_MAX_DEFINES][64], *define_list[OVD_MAX_DEFINES];
    struct kernel_resources resources[REPORT_MAX_KERNELS];
    Ovd__KernelReport kernels[REPORT_MAX_KERNELS], *kernel_list[REPORT_MAX_KERNELS];
    Ovd__Proof proof;
};

/* Fills in report->message, which borrows from `result`. */
void shape_report_fill(struct shape_report *report, const struct override *override,
                       const struct call *call, struct build_result *result);
