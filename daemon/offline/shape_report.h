/* The part of `ovctl override check`'s report that covers one call. */
#pragma once

#include "daemon/children/ptxas_report.h"
#include "daemon/children/trial.h"
#include "daemon/offline/offline_build.h"
#include "daemon/policy/to_proto.h"
#include "offline.pb-c.h"

#define REPORT_MAX_KERNELS 32

/* A ShapeReport, and the storage that it points into. Starts with only `message` initialised. */
struct shape_report {
    Ovd__ShapeReport message;
    struct proto_shape shape;
    char defines[OVD_MAX_DEFINES][64], *define_list[OVD_MAX_DEFINES];
    struct kernel_resources resources[REPORT_MAX_KERNELS];
    Ovd__KernelReport kernels[REPORT_MAX_KERNELS], *kernel_list[REPORT_MAX_KERNELS];
    struct trial_record record;
    Ovd__Proof proof;
    Ovd__InstalledTiming best_installed;
};

/* For a kernel that a trial found correct. The record is copied. */
void shape_report_set_proof(struct shape_report *report, const struct trial_record *record);

void shape_report_set_best_installed(struct shape_report *report, const struct override *override,
                                     double kernel_us);

/* Fills in the rest of report->message, which borrows from `result`. */
void shape_report_fill(struct shape_report *report, const struct override *override,
                       const struct call *call, struct build_result *result);
