#include "client/lib/lease/lease.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/text.h"
#include "client/lib/lease/modules.h"
#include "kernels/contract/call.h"

int lease_create(struct task *task, const struct form *form, const struct site_kind *kind,
                 struct lease **lease)
{
    struct lease *fresh = calloc(1, sizeof *fresh);

    if (!fresh)
        return task_fail(task, ERR_MEMORY, "no memory for a lease");
    fresh->holds = 1;
    fresh->recheck_ns = CLOCK_NEVER;
    fresh->form = *form;
    fresh->site.kind = kind;

    int rc = kind->describe(&fresh->site, &task->err);
    if (rc)
        free(fresh);
    else
        *lease = fresh;
    return rc;
}

struct lease *lease_hold(struct lease *lease)
{
    atomic_fetch_add_explicit(&lease->holds, 1, memory_order_relaxed);
    return lease;
}

void lease_drop(struct lease *lease)
{
    if (lease && atomic_fetch_sub(&lease->holds, 1) == 1)
        free(lease);
}

void lease_decline(struct ovd_call_result *result, const char *reason, const char *detail)
{
    result->route = OVD_DECLINED;
    *result->served_by = '\0';
    text_copy(result->reason, sizeof result->reason, reason);
    text_copy(result->detail, sizeof result->detail, detail);
}

bool lease_has_same_kernel(const struct lease *a, const struct lease *b)
{
    bool declines = a->result.route == OVD_DECLINED;

    return declines == (b->result.route == OVD_DECLINED) &&
           (declines || a == b || strcmp(a->variant, b->variant) == 0);
}

int lease_replaced(const struct lease *lease, int tensor)
{
    int input = lease->tensors[tensor].in_place ? lease->form.tensor_count - 1 : -1;

    while (input >= 0 && lease->tensors[input].index + 1 != lease->tensors[tensor].in_place)
        input--;
    return input;
}

static int check_contract(const struct form *form, struct call *call, struct error *err)
{
    const struct op *op;
    int rc = op_find(form->op, &op, err);

    if (rc)
        return rc;
    call_init(call, op);
    for (int i = 0; !rc && i < form->tensor_count; i++) {
        const struct ovd_operand *tensor = &form->tensors[i];
        struct place place = {(uint64_t)(tensor->in_place ? tensor->in_place - 1 : i),
                              (uint64_t)tensor->align % OVD_MAX_ALIGN};
        rc = call_set_tensor(call, tensor->name, tensor->dtype, &tensor->layout, place, err);
    }
    for (int i = 0; !rc && i < form->scalar_count; i++)
        rc = call_set_scalar(call, form->scalars[i].name, form->scalars[i].value, err);
    return rc ? rc : call_check(call, err);
}

int lease_take_reference(struct lease *lease, struct error *err)
{
    struct call call;
    int rc = check_contract(&lease->form, &call, err);

    if (rc)
        return rc;
    lease->problem = call.problem;
    for (int i = 0; i < lease->form.tensor_count; i++) {
        int index = op_operand_index(call.op, lease->form.tensors[i].name);
        lease->tensors[i] =
            (struct lease_tensor){.index = (uint32_t)index,
                                  .output = call.op->operands[index].output,
                                  .updated = op_updates(call.op, &call.problem, index),
                                  .in_place = (uint32_t)call.problem.operands[index].in_place,
                                  .bytes = call_operand_bytes(&call.problem.operands[index])};
    }
    if (lease->form.purpose == FORM_FOR_CHECK)
        return 0;
    call.op->reference[lease->site.kind->backend].plan(&call.problem, &lease->site.target,
                                                       &lease->plan);
    lease->result.route = OVD_REFERENCE;
    text_copy(lease->result.served_by, sizeof lease->result.served_by, "reference");
    return modules_bind(lease, &(struct module_source){call.op->name, -1, call.op, true}, err);
}
