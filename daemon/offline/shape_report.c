#include "daemon/offline/shape_report.h"

#include <inttypes.h>

#include "base/text.h"
#include "proto/reason.h"

/*
 * Lists the kernels and their resources, from ptxas's log. A prebuilt cubin has no log, so its
 * footprint is used. For host code there are only the names in the plan.
 */
static size_t read_resources(const struct build_result *result, enum backend backend,
                             struct kernel_resources *resources)
{
    const struct footprint *footprint = &result->footprint;
    const char *log = result->log;
    size_t count = 0;

    if (backend == BACKEND_HOST) {
        for (; count < result->plan.launch_count; count++)
            text_copy(resources[count].name, sizeof resources->name,
                      result->plan.launches[count].kernel);
        return count;
    }
    while (count < REPORT_MAX_KERNELS && ptxas_report_next(&log, &resources[count]))
        count++;
    if (count || !*footprint->kernel)
        return count;
    text_copy(resources->name, sizeof resources->name, footprint->kernel);
    resources->registers = footprint->registers;
    resources->stack_bytes = footprint->stack_bytes;
    return 1;
}

static void add_kernels(struct shape_report *report, const struct build_result *result,
                        enum backend backend)
{
    report->message.kernels = report->kernel_list;
    report->message.n_kernels = read_resources(result, backend, report->resources);
    for (size_t i = 0; i < report->message.n_kernels; i++) {
        struct kernel_resources *from = &report->resources[i];
        Ovd__KernelReport *to = report->kernel_list[i] = &report->kernels[i];

        ovd__kernel_report__init(to);
        to->name = text_sanitize(from->name, false);
        to->registers = from->registers;
        to->stack_bytes = from->stack_bytes;
        to->spill_bytes = from->spill_bytes;
        to->shared_bytes = from->shared_bytes;
    }
}

static void add_defines(struct shape_report *report, const struct ovd_plan *plan)
{
    report->message.defines = report->define_list;
    report->message.n_defines = *plan->declined ? 0 : plan->define_count;
    for (size_t i = 0; i < report->message.n_defines; i++) {
        report->define_list[i] = report->defines[i];
        snprintf(report->defines[i], sizeof report->defines[i], "%s=%" PRId64,
                 plan->defines[i].name, plan->defines[i].value);
    }
}

void shape_report_set_proof(struct shape_report *report, const struct trial_record *record)
{
    report->record = *record;
    report->proof = trial_proof(&report->record);
    report->message.proof = &report->proof;
}

void shape_report_set_best_installed(struct shape_report *report, const struct override *override,
                                     double kernel_us)
{
    ovd__installed_timing__init(&report->best_installed);
    report->best_installed.name = (char *) override->name;
    report->best_installed.kernel_us = kernel_us;
    report->message.best_installed = &report->best_installed;
}

void shape_report_fill(struct shape_report *report, const struct override *override,
                       const struct call *call, struct build_result *result)
{
    Ovd__ShapeReport *message = &report->message;
    struct failure *failure = &result->failure;
    struct shape shape = shape_of(call);

    message->n_shape = to_proto_shape(&report->shape, &shape);
    message->shape = report->shape.list;
    message->log = result->log;
    message->compile_ms = (uint32_t)result->compile_ms;
    add_defines(report, &result->plan);
    if (result->code_fd >= 0)
        add_kernels(report, result, override->backend);
    if (result->failed) {
        message->result = (char *)(failure->reason ? failure->reason : REASON_PENDING);
        message->detail = failure->detail;
        message->evidence = (char *)failure->evidence;
    } else if (*result->plan.declined) {
        message->result = REASON_UNSUPPORTED;
        message->detail = result->plan.declined;
    } else {
        message->result = message->proof ? "passed" : "compiled";
    }
}
