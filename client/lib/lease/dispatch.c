/* ovd_dispatch: from a call to its lease, and from the lease to a launch. */
#include <sys/param.h>

#include "client/lib/argument.h"
#include "client/lib/lease/addresses.h"
#include "client/lib/lease/fault_log.h"
#include "client/lib/lease/isolated.h"
#include "client/lib/lease/obtain.h"
#include "client/lib/lease/step.h"

#define KNOWN_FLAGS                                                                     \
    (OVD_CALL_WAIT | OVD_CALL_OR_REFERENCE | OVD_CALL_CHECKED | OVD_CALL_WAIT_BRIEFLY | \
     OVD_CALL_REPEATABLE | OVD_CALL_RECOMPUTED)

/* The sizes of the structs in programs that were built before they had these fields. */
#define LEAST_CALL_BYTES offsetof(struct ovd_call, step)
#define LEAST_RESULT_BYTES offsetof(struct ovd_call_result, flags)

static int launch(struct task *task, const struct lease *lease, const struct ovd_call *call)
{
    const struct site_kind *kind = lease->site.kind;
    struct ledger_record *record = lease->record;
    struct plan_memory memory = {0};
    bool watched = record && kind == &site_host;
    struct robust_list_head *robust = NULL;
    void *addresses[OVD_MAX_OPERANDS];

    if (addresses_gather(task, lease, call, addresses))
        return task->err.code;
    for (size_t i = 0; i < call->tensor_count; i++)
        memory.operands[lease->tensors[i].index] = addresses[i];
    if (lease->plan.workspace_bytes) {
        void *block;
        if (addresses_allocate(task, call, OVD_WORKSPACE,
                               (uint64_t)lease->plan.workspace_bytes + PLAN_WORKSPACE_ALIGN - 1,
                               &block))
            return task->err.code;
        memory.workspace = (char *)block + -(uintptr_t)block % PLAN_WORKSPACE_ALIGN;
    }
    if (record) {
        atomic_fetch_add_explicit(&record->calls, 1, memory_order_relaxed);
        if (!record->captured && kind->is_capturing(call->stream))
            record->captured = 1;
    }
    if (watched) {
        robust = fault_log_enter(task->client, record);
        record->running++;
    }
    int rc = kind->launch(&lease->plan, lease->kernels, &lease->problem, &memory, call->stream,
                          &task->err);
    if (watched) {
        record->running--;
        fault_log_leave(robust);
    }
    return rc;
}

/* May still decline. */
static int serve(struct task *task, const struct lease *lease, const struct ovd_call *call,
                 struct ovd_call_result *result)
{
    if (addresses_check(task, lease, call))
        return task->err.code;
    if (result->route == OVD_ISOLATED)
        return isolated_run(task, lease, call, result);
    if (result->route == OVD_LEASED && lease->plan.workspace_bytes && !call->allocate) {
        lease_decline(result, DECLINED_UNSUPPORTED,
                      "it needs workspace, and call.allocate is NULL");
        return 0;
    }
    return launch(task, lease, call);
}

static int serve_override(struct task *task, const struct ovd_call *call, const struct form *form,
                          const struct site_kind *kind, struct ovd_call_result *result)
{
    struct lease *lease;
    int rc =
        (call->step ? step_obtain_lease : obtain_lease)(task, call, form, kind, &lease, result);

    if (!rc && lease) {
        uint64_t flags = result->flags;

        *result = lease->result;
        result->flags |= flags;
        if (result->route != OVD_DECLINED)
            rc = serve(task, lease, call, result);
        else if (lease->record)
            atomic_fetch_add_explicit(&lease->record->calls, 1, memory_order_relaxed);
    }
    lease_drop(lease);
    return rc;
}

/* For a call that no override serves. The result keeps its reason. */
static int check_or_serve_reference(struct task *task, const struct ovd_call *call,
                                    struct form *form, const struct site_kind *kind,
                                    struct ovd_call_result *result)
{
    struct lease *lease;

    form->purpose = call->flags & OVD_CALL_OR_REFERENCE ? FORM_FOR_REFERENCE : FORM_FOR_CHECK;

    int rc = obtain_reference(task, form, kind, &lease);
    if (!rc && form->purpose == FORM_FOR_CHECK) {
        rc = addresses_check(task, lease, call);
    } else if (!rc) {
        result->route = OVD_REFERENCE;
        memcpy(result->served_by, lease->result.served_by, sizeof result->served_by);
        rc = serve(task, lease, call, result);
    }
    lease_drop(lease);
    return rc;
}

static int dispatch(struct task *task, const struct ovd_call *call, struct ovd_call_result *result)
{
    const struct site_kind *kind = &site_host;
    uint64_t context = 0;
    struct form form;

    if (argument_check_flags(task, "call", call->flags, KNOWN_FLAGS) ||
        (call->gpu != OVD_HOST && site_find_gpu(call->gpu, &kind, &context, &task->err)) ||
        form_of_call(task, call, context, &form))
        return task->err.code;

    int rc = serve_override(task, call, &form, kind, result);
    if (!rc && result->route == OVD_DECLINED &&
        call->flags & (OVD_CALL_OR_REFERENCE | OVD_CALL_CHECKED))
        rc = check_or_serve_reference(task, call, &form, kind, result);
    return rc;
}

/* For a caller whose structs end early, and for flags that imply others. */
static int dispatch_copies(struct task *task, const struct ovd_call *call,
                           struct ovd_call_result *result)
{
    struct ovd_call whole_call = {0};
    struct ovd_call_result whole_result = {0};

    memcpy(&whole_call, call, MIN(call->size, sizeof *call));
    if (whole_call.flags & OVD_CALL_REPEATABLE)
        whole_call.flags |= OVD_CALL_WAIT;

    int rc = dispatch(task, &whole_call, &whole_result);
    memcpy(result, &whole_result, MIN(result->size, sizeof *result));
    return rc;
}

int ovd_dispatch(ovd_client *client, const struct ovd_call *call, int timeout_ms,
                 struct ovd_call_result *result)
{
    struct task task;

    if (task_begin(&task, client, timeout_ms) ||
        argument_clear_result(&task, "call_result", result, LEAST_RESULT_BYTES) ||
        argument_check_struct(&task, "call", call, LEAST_CALL_BYTES, sizeof *call))
        return task_end(&task, task.err.code);

    size_t result_bytes = result->size;
    bool is_whole = call->size >= sizeof *call && result_bytes >= sizeof *result &&
                    !(call->flags & OVD_CALL_REPEATABLE);
    int rc = (is_whole ? dispatch : dispatch_copies)(&task, call, result);

    result->size = result_bytes;
    return task_end(&task, rc);
}
