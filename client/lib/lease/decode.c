#include "client/lib/lease/decode.h"

#include "base/clock.h"
#include "base/text.h"
#include "kernels/contract/call.h"
#include "kernels/contract/layout.h"

static int unusable(struct error *err, const char *what)
{
    return error_set(err, ERR_UNSUPPORTED, "libovd " OVD_VERSION " cannot use the lease's %s",
                     what);
}

static int decode_operands(struct lease *lease, const Ovd__Lease *message, struct error *err)
{
    if (message->n_operands != (size_t)lease->key.tensor_count)
        return unusable(err, "operands");
    for (size_t i = 0; i < message->n_operands; i++) {
        const Ovd__Operand *given = message->operands[i];
        if (given->index >= OVD_MAX_OPERANDS)
            return unusable(err, "operands");

        struct ovd_operand *operand = &lease->problem.operands[given->index];
        *operand = lease->key.tensors[i];
        if (layout_check(&operand->layout, err))
            return ERR_INVALID;
        lease->tensors[i] = (struct lease_tensor){given->index, given->output, given->updated,
                                                  given->in_place, call_operand_bytes(operand)};
    }
    return 0;
}

static int decode_tensor_map(struct ovd_launch *launch, const Ovd__TensorMap *message,
                             struct error *err)
{
    if (!message || message->base.n_unknown_fields || message->n_sizes > OVD_MAX_MAP_RANK ||
        message->n_strides != message->n_sizes || message->n_box != message->n_sizes)
        return unusable(err, "tensor maps");

    struct ovd_tensor_map map = {
        .operand = (int32_t)message->operand,
        .rank = (int32_t)message->n_sizes,
        .swizzle_bytes = (int32_t)message->swizzle_bytes,
        .l2_promotion_bytes = (int32_t)message->l2_promotion_bytes,
        .offset = message->offset,
    };
    for (int i = 0; i < map.rank; i++) {
        map.size[i] = message->sizes[i];
        map.stride[i] = message->strides[i];
        map.box[i] = message->box[i];
    }
    ovd_pass_tensor_map(launch, &map);
    return 0;
}

static int decode_launch(struct ovd_launch *launch, const Ovd__Launch *message, struct error *err)
{
    if (message->n_grid != 3 || message->n_block != 3 || message->n_slots > OVD_MAX_SLOTS ||
        message->base.n_unknown_fields)
        return unusable(err, "launches");
    text_copy(launch->kernel, sizeof launch->kernel, message->kernel);
    memcpy(launch->grid, message->grid, sizeof launch->grid);
    memcpy(launch->block, message->block, sizeof launch->block);
    launch->shared_bytes = message->shared_bytes;
    launch->early_start = (uint32_t)message->early_start;
    for (size_t i = 0; i < message->n_slots; i++) {
        const Ovd__Slot *slot = message->slots[i];

        if (slot->kind != OVD_SLOT_TENSOR_MAP)
            ovd_pass(launch, slot->kind, slot->value);
        else if (decode_tensor_map(launch, slot->tensor_map, err))
            return err->code;
    }
    return 0;
}

static int decode_plan(struct lease *lease, const Ovd__Lease *message, struct error *err)
{
    const struct op widest = {.operand_count = OVD_MAX_OPERANDS, .scalar_count = OVD_MAX_SCALARS};
    struct ovd_plan *plan = &lease->plan;
    int rc = 0;

    if (message->n_scalars > OVD_MAX_SCALARS || message->n_launches > OVD_MAX_LAUNCHES)
        return unusable(err, "plan");
    for (size_t i = 0; i < message->n_scalars; i++)
        lease->problem.scalars[i].value = message->scalars[i];
    plan->workspace_bytes = (int64_t)message->workspace_bytes;
    plan->launch_count = (uint32_t)message->n_launches;
    for (size_t i = 0; !rc && i < message->n_launches; i++)
        rc = decode_launch(&plan->launches[i], message->launches[i], err);
    return rc ? rc : plan_check(plan, &widest, lease->device.ops->backend, err);
}

struct ovd_guard_settings lease_decode_settings(const Ovd__Settings *message)
{
    if (!message)
        return (struct ovd_guard_settings){0};

    struct ovd_guard_settings settings = {
        .compile_timeout_ms = message->compile_timeout_ms,
        .compile_memory_bytes = message->compile_memory_bytes,
        .launch_timeout_ms = message->launch_timeout_ms,
        .trial_memory_bytes = message->trial_memory_bytes,
        .audit_ppm = message->audit_ppm,
        .audit_auto = (uint32_t)message->audit_auto,
        .allow_nondeterministic = (uint32_t)message->allow_nondeterministic,
    };
    text_copy(settings.first_call, sizeof settings.first_call, message->first_call);
    return settings;
}

/* A guard has no plan. Its kernel is not ovd's to read, so any assertion may be its own. */
static int decode_guard(struct lease *lease, const Ovd__Lease *message, struct error *err)
{
    lease->may_assert = true;
    lease->notes = strdup(message->notes);
    return lease->notes ? 0 : error_set(err, ERR_MEMORY, "no memory for a lease");
}

int lease_decode(struct lease *lease, const Ovd__Lease *message, struct error *err)
{
    struct ovd_call_result *result = &lease->result;
    bool leased = strcmp(message->route, "leased") == 0;

    lease->generation = message->generation;
    lease->recheck_ns = message->recheck_ms ? clock_after_ms(message->recheck_ms) : CLOCK_NEVER;
    lease->launch_timeout_ms = message->launch_timeout_ms;
    lease->settings = lease_decode_settings(message->settings);
    lease->needs_trial = message->needs_trial;
    if (!message->outcome)
        return unusable(err, "outcome");
    lease_decline(result, message->outcome->reason, message->outcome->detail);
    if (strcmp(message->route, "declined") == 0)
        return 0;
    if (!leased && strcmp(message->route, "isolated") != 0)
        return unusable(err, "route");
    result->route = leased ? OVD_LEASED : OVD_ISOLATED;
    text_copy(result->served_by, sizeof result->served_by, message->outcome->served_by);
    text_copy(lease->variant, sizeof lease->variant, message->variant);
    if (lease->key.purpose == CALL_KEY_FOR_GUARD)
        return decode_guard(lease, message, err);

    int rc = decode_operands(lease, message, err);
    return rc || !leased ? rc : decode_plan(lease, message, err);
}
