/* ovd_dispatch: from a call to its lease, and from the lease to a launch. */
#include <inttypes.h>

#include "client/lib/argument.h"
#include "client/lib/lease/isolated.h"
#include "client/lib/lease/obtain.h"

#define KNOWN_FLAGS (OVD_CALL_WAIT | OVD_CALL_OR_REFERENCE)

static int allocate(struct task *task, const struct ovd_call *call, int tensor, uint64_t bytes,
                    void **address)
{
    const char *name = tensor == OVD_WORKSPACE ? "the workspace" : call->tensors[tensor].name;

    if (!call->allocate)
        return task_fail(task, ERR_INVALID, "call.allocate is NULL, and %s needs it", name);
    *address = call->allocate(call->context, tensor, bytes);
    if (!*address && bytes)
        return task_fail(task, ERR_MEMORY, "no memory for %s: %" PRIu64 " bytes", name, bytes);
    if (tensor != OVD_WORKSPACE && (uintptr_t)*address % OVD_MAX_ALIGN)
        return task_fail(task, ERR_INVALID, "the memory for %s is not aligned to %d bytes", name,
                         OVD_MAX_ALIGN);
    return 0;
}

/* The daemon has checked all else, but it never sees these addresses. */
static int check_addresses(struct task *task, const struct lease *lease,
                           const struct ovd_call *call)
{
    for (size_t i = 0; i < call->tensor_count; i++) {
        const struct ovd_view *view = &call->tensors[i];
        uintptr_t start = (uintptr_t)view->data, end = start + lease->tensors[i].bytes;

        if (!start && start != end && (!lease->tensors[i].output || lease->tensors[i].updated))
            return task_fail(task, ERR_INVALID, "tensor '%s' has no data", view->name);
        for (size_t j = 0;
             start && start != end && lease->tensors[i].output && j < call->tensor_count; j++) {
            uintptr_t other = (uintptr_t)call->tensors[j].data, bytes = lease->tensors[j].bytes;

            if (j != i && other && bytes && other < end && start < other + bytes)
                return task_fail(task, ERR_INVALID, "output '%s' overlaps '%s'", view->name,
                                 call->tensors[j].name);
        }
    }
    return 0;
}

static int gather(struct task *task, const struct lease *lease, const struct ovd_call *call,
                  void **addresses)
{
    int rc = check_addresses(task, lease, call);

    for (size_t i = 0; !rc && i < call->tensor_count; i++) {
        const struct lease_tensor *tensor = &lease->tensors[i];

        addresses[i] = call->tensors[i].data;
        if (!addresses[i] && tensor->output && (tensor->bytes || call->allocate))
            rc = allocate(task, call, (int)i, tensor->bytes, &addresses[i]);
    }
    return rc;
}

static int launch(struct task *task, const struct lease *lease, const struct ovd_call *call,
                  void *const *addresses)
{
    const struct site_kind *kind = lease->site.kind;
    struct ledger_record *record = lease->record;
    struct plan_memory memory = {0};
    bool watched = record && kind == &site_host;

    for (size_t i = 0; i < call->tensor_count; i++)
        memory.operands[lease->tensors[i].index] = addresses[i];
    if (lease->plan.workspace_bytes) {
        void *block;
        if (allocate(task, call, OVD_WORKSPACE,
                     (uint64_t)lease->plan.workspace_bytes + PLAN_WORKSPACE_ALIGN - 1, &block))
            return task->err.code;
        memory.workspace = (char *)block + -(uintptr_t)block % PLAN_WORKSPACE_ALIGN;
    }
    if (record) {
        atomic_fetch_add_explicit(&record->calls, 1, memory_order_relaxed);
        if (!record->captured && kind->is_capturing(call->stream))
            record->captured = 1;
    }
    if (watched)
        record->running++;
    int rc = kind->launch(&lease->plan, lease->kernels, &lease->problem, &memory, call->stream,
                          &task->err);
    if (watched)
        record->running--;
    return rc;
}

/* May still decline. */
static int serve(struct task *task, const struct lease *lease, const struct ovd_call *call,
                 struct ovd_call_result *result)
{
    void *addresses[OVD_MAX_OPERANDS];
    bool isolated = result->route == OVD_ISOLATED;

    if (isolated && !isolated_can_run(task, lease, call, result))
        return 0;
    if (result->route == OVD_LEASED && lease->plan.workspace_bytes && !call->allocate) {
        lease_decline(result, DECLINED_UNSUPPORTED,
                      "it needs workspace, and call.allocate is NULL");
        return 0;
    }

    int rc = gather(task, lease, call, addresses);
    if (rc)
        return rc;
    return isolated ? isolated_run(task, lease, addresses, call->stream, result)
                    : launch(task, lease, call, addresses);
}

static int serve_override(struct task *task, const struct ovd_call *call, const struct form *form,
                          const struct site_kind *kind, struct ovd_call_result *result)
{
    struct lease *lease;
    int rc = obtain_lease(task, call, form, kind, &lease, result);

    if (!rc && lease) {
        size_t size = result->size;

        *result = lease->result;
        result->size = size;
        if (result->route != OVD_DECLINED)
            rc = serve(task, lease, call, result);
    }
    lease_drop(lease);
    return rc;
}

/* The result keeps its reason. */
static int serve_reference(struct task *task, const struct ovd_call *call, struct form *form,
                           const struct site_kind *kind, struct ovd_call_result *result)
{
    struct lease *lease;
    int rc = obtain_reference(task, form, kind, &lease);

    if (!rc) {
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

    if (argument_clear_result(task, "call_result", result, sizeof *result) ||
        argument_check_struct(task, "call", call, sizeof *call) ||
        argument_check_flags(task, "call", call->flags, KNOWN_FLAGS) ||
        (call->gpu != OVD_HOST && site_find_gpu(call->gpu, &kind, &context, &task->err)) ||
        form_of_call(task, call, context, &form))
        return task->err.code;

    int rc = serve_override(task, call, &form, kind, result);
    if (!rc && result->route == OVD_DECLINED && call->flags & OVD_CALL_OR_REFERENCE)
        rc = serve_reference(task, call, &form, kind, result);
    return rc;
}

int ovd_dispatch(ovd_client *client, const struct ovd_call *call, int timeout_ms,
                 struct ovd_call_result *result)
{
    struct task task;
    int rc = task_begin(&task, client, timeout_ms);

    return task_end(&task, rc ? rc : dispatch(&task, call, result));
}
