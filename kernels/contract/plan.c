#include "kernels/contract/plan.h"

#include <inttypes.h>

#include "kernels/contract/layout.h"
#include "kernels/contract/tensor_map.h"

#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_"

/* Names reach a compiler's command line, so nothing but a C identifier may pass. */
static int check_name(const char *what, const char *name, size_t size, struct error *err)
{
    if (!memchr(name, '\0', size) || !strspn(name, LETTERS) ||
        name[strspn(name, LETTERS "0123456789")])
        return error_set(err, ERR_INVALID, "%s '%.*s' is not an identifier", what, (int)size, name);
    return 0;
}

static int check_count(const char *what, uint64_t count, uint32_t limit, struct error *err)
{
    if (count > limit)
        return error_set(err, ERR_INVALID, "%" PRIu64 " %s is over the limit of %u", count, what,
                         limit);
    return 0;
}

static bool slot_is_valid(const struct ovd_slot *slot, const struct ovd_launch *launch,
                          const struct ovd_plan *plan, const struct op *op)
{
    switch (slot->kind) {
    case OVD_SLOT_TENSOR:
    case OVD_SLOT_LAYOUT:
        return slot->value >= -1 && slot->value < op->operand_count;
    case OVD_SLOT_SCALAR:
        return slot->value >= 0 && slot->value < op->scalar_count;
    case OVD_SLOT_WORKSPACE:
        return slot->value >= 0 && slot->value <= plan->workspace_bytes;
    case OVD_SLOT_TENSOR_MAP:
        return (uint64_t)slot->value < launch->tensor_map_count;
    default:
        return slot->kind == OVD_SLOT_INTEGER;
    }
}

static int check_launch(const struct ovd_launch *launch, const struct ovd_plan *plan,
                        const struct op *op, enum backend backend, struct error *err)
{
    if (check_name("kernel name", launch->kernel, sizeof launch->kernel, err) ||
        check_count("arguments", launch->slot_count, OVD_MAX_SLOTS, err) ||
        check_count("tensor maps", launch->tensor_map_count,
                    backend == BACKEND_CUDA ? OVD_MAX_TENSOR_MAPS : 0, err))
        return ERR_INVALID;
    for (uint32_t i = 0; i < launch->tensor_map_count; i++) {
        if (tensor_map_check(&launch->tensor_maps[i], op->operand_count, err))
            return error_set(err, ERR_INVALID, "tensor map %u of %s: %s", i + 1, launch->kernel,
                             err->message);
    }
    for (uint32_t i = 0; i < launch->slot_count; i++) {
        if (!slot_is_valid(&launch->slots[i], launch, plan, op))
            return error_set(err, ERR_INVALID,
                             "argument %u of %s names no operand, scalar or part of the workspace",
                             i + 1, launch->kernel);
    }
    for (int axis = 0; backend == BACKEND_CUDA && axis < 3; axis++) {
        if (!launch->grid[axis] || !launch->block[axis])
            return error_set(err, ERR_INVALID, "%s has an empty grid or block", launch->kernel);
    }
    return 0;
}

int plan_check(const struct ovd_plan *plan, const struct op *op, enum backend backend,
               struct error *err)
{
    int rc = 0;

    if (!memchr(plan->declined, '\0', sizeof plan->declined))
        return error_set(err, ERR_INVALID, "the reason for declining has no end");
    if (*plan->declined)
        return 0;
    if (plan->launch_count == 0)
        return error_set(err, ERR_INVALID, "it neither declines nor launches anything");
    if (plan->workspace_bytes < 0 || plan->workspace_bytes > PLAN_MAX_WORKSPACE_BYTES)
        return error_set(err, ERR_INVALID, "a workspace of %" PRId64 " bytes: expected 0 to 2^40",
                         plan->workspace_bytes);
    if (check_count("definitions", plan->define_count, OVD_MAX_DEFINES, err) ||
        check_count("launches", plan->launch_count, OVD_MAX_LAUNCHES, err))
        return ERR_INVALID;
    for (uint32_t i = 0; !rc && i < plan->define_count; i++)
        rc = check_name("definition", plan->defines[i].name, sizeof plan->defines[i].name, err);
    for (uint32_t i = 0; !rc && i < plan->launch_count; i++)
        rc = check_launch(&plan->launches[i], plan, op, backend, err);
    return rc;
}

/* A mask of the operands that some launch receives. */
static unsigned tensors_passed(const struct ovd_plan *plan)
{
    unsigned passed = 0;

    for (uint32_t i = 0; i < plan->launch_count; i++) {
        for (uint32_t j = 0; j < plan->launches[i].slot_count; j++) {
            const struct ovd_slot *slot = &plan->launches[i].slots[j];
            if (slot->kind == OVD_SLOT_TENSOR && slot->value >= 0)
                passed |= 1U << slot->value;
            if (slot->kind == OVD_SLOT_TENSOR_MAP)
                passed |= 1U << plan->launches[i].tensor_maps[slot->value].operand;
        }
    }
    return passed;
}

void plan_decline_if_partial(struct ovd_plan *plan, const struct op *op,
                             const struct ovd_problem *problem)
{
    unsigned present = 0, empty = 0;

    if (*plan->declined)
        return;

    unsigned passed = tensors_passed(plan);
    for (int i = 0; i < op->operand_count; i++) {
        const struct ovd_operand *operand = &problem->operands[i];
        unsigned pair = operand->in_place ? 1U << i | 1U << (operand->in_place - 1) : 0;

        if (operand->dtype)
            present |= 1U << i;
        if (operand->dtype && !layout_elements(&operand->layout))
            empty |= 1U << i;
        if (passed & pair)
            passed |= pair;
    }
    for (int i = 0; i < op->operand_count; i++) {
        const struct op_operand *spec = &op->operands[i];
        /* With an empty tensor, outputs are empty or sums of nothing, so no input is needed. */
        bool needed = spec->output || !empty;

        if (needed && (present & ~empty & ~passed) >> i & 1) {
            ovd_decline(plan, "its plan passes '%s' to no kernel", spec->name);
            return;
        }
    }
}

static union ovd_arg bind_slot(struct ovd_slot slot, const struct ovd_problem *problem,
                               const struct plan_memory *memory)
{
    static const struct ovd_layout ABSENT;

    switch (slot.kind) {
    case OVD_SLOT_TENSOR:
        return (union ovd_arg){.pointer = slot.value < 0 ? NULL : memory->operands[slot.value]};
    case OVD_SLOT_LAYOUT:
        return (union ovd_arg){.layout = slot.value < 0 ? &ABSENT
                                                        : &problem->operands[slot.value].layout};
    case OVD_SLOT_SCALAR:
        return (union ovd_arg){.scalar = (float)problem->scalars[slot.value].value};
    case OVD_SLOT_WORKSPACE:
        return (union ovd_arg){.pointer = (char *)memory->workspace + slot.value};
    default:
        return (union ovd_arg){.integer = slot.value};
    }
}

void plan_bind(const struct ovd_launch *launch, const struct ovd_problem *problem,
               const struct plan_memory *memory, union ovd_arg args[OVD_MAX_SLOTS])
{
    for (uint32_t i = 0; i < OVD_MAX_SLOTS; i++) {
        args[i] = i < launch->slot_count ? bind_slot(launch->slots[i], problem, memory)
                                         : (union ovd_arg){.integer = 0};
    }
}
