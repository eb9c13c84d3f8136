#include "daemon/children/signature.h"

#include <inttypes.h>

#include "base/text.h"
#include "proto/reason.h"

#define ENCODED_MAP_BYTES 128
#define PHRASE_BYTES 80

/* What a kernel must declare for each kind of slot. */
static const struct {
    const char *type;
    uint32_t bytes;
    enum parameter_kind kind;
} EXPECTED[] = {
    [OVD_SLOT_TENSOR] = {"a pointer", sizeof(void *), PARAMETER_POINTER},
    [OVD_SLOT_LAYOUT] = {"an ovd_layout by value", sizeof(struct ovd_layout), PARAMETER_ANY},
    [OVD_SLOT_SCALAR] = {"a float", sizeof(float), PARAMETER_FLOAT},
    [OVD_SLOT_WORKSPACE] = {"a pointer", sizeof(void *), PARAMETER_POINTER},
    [OVD_SLOT_INTEGER] = {"a long long", sizeof(int64_t), PARAMETER_INTEGER},
    [OVD_SLOT_TENSOR_MAP] = {"an ovd_encoded_map by value", ENCODED_MAP_BYTES, PARAMETER_ANY},
};

bool signature_is_valid(const struct signature *signature)
{
    for (size_t i = 0; i < SIGNATURE_MAX_PARAMETERS; i++) {
        const struct parameter *parameter = &signature->parameters[i];

        if (parameter->kind >= PARAMETER_KIND_COUNT ||
            !memchr(parameter->name, 0, sizeof parameter->name))
            return false;
    }
    return signature->state <= SIGNATURE_NO_KERNEL;
}

static bool accepts(const struct parameter *parameter, struct ovd_slot slot)
{
    enum parameter_kind kind = EXPECTED[slot.kind].kind;

    if (parameter->bytes != EXPECTED[slot.kind].bytes)
        return false;
    /* The integer 0 is the way to pass a null pointer in place of a workspace. */
    if (parameter->kind == PARAMETER_POINTER && slot.kind == OVD_SLOT_INTEGER)
        return slot.value == 0;
    if (parameter->kind == PARAMETER_POINTER_OR_INTEGER)
        return kind == PARAMETER_POINTER || kind == PARAMETER_INTEGER;
    return parameter->kind == kind || parameter->kind == PARAMETER_ANY;
}

static void describe_slot(const struct ovd_launch *launch, struct ovd_slot slot,
                          const struct op *op, char out[PHRASE_BYTES])
{
    if (slot.kind == OVD_SLOT_INTEGER)
        snprintf(out, PHRASE_BYTES, "the integer %" PRId64, slot.value);
    else if (slot.kind == OVD_SLOT_WORKSPACE)
        snprintf(out, PHRASE_BYTES, "the workspace");
    else if (slot.kind == OVD_SLOT_SCALAR)
        snprintf(out, PHRASE_BYTES, "the scalar %s", op->scalars[slot.value].name);
    else if (slot.kind == OVD_SLOT_TENSOR_MAP)
        snprintf(out, PHRASE_BYTES, "a tensor map of %s",
                 op->operands[launch->tensor_maps[slot.value].operand].name);
    else
        snprintf(out, PHRASE_BYTES, "%s %s",
                 slot.kind == OVD_SLOT_LAYOUT ? "the layout of" : "the tensor",
                 slot.value < 0 ? "that the call left out" : op->operands[slot.value].name);
}

/* As in "parameter 5 (n) of kernel scale is an integer of 4 bytes". */
static void describe_parameter(const struct signature *signature, uint32_t index,
                               const char *kernel, char out[FAILURE_DETAIL_BYTES])
{
    static const char *const KINDS[] = {
        [PARAMETER_ANY] = "has",
        [PARAMETER_POINTER] = "is a pointer of",
        [PARAMETER_INTEGER] = "is an integer of",
        [PARAMETER_FLOAT] = "is a floating-point number of",
        [PARAMETER_POINTER_OR_INTEGER] = "is a pointer or an integer of",
    };
    const struct parameter *parameter = &signature->parameters[index];

    snprintf(out, FAILURE_DETAIL_BYTES, "parameter %u", index + 1);
    if (*parameter->name)
        text_append(out, FAILURE_DETAIL_BYTES, " (%s)", parameter->name);
    text_append(out, FAILURE_DETAIL_BYTES, " of kernel %s ", kernel);
    if (index < signature->count)
        text_append(out, FAILURE_DETAIL_BYTES, "%s %u byte%s", KINDS[parameter->kind],
                    parameter->bytes, parameter->bytes == 1 ? "" : "s");
    else
        text_append(out, FAILURE_DETAIL_BYTES, "is missing");
}

static bool refuses_launch(const struct signature *signature, const struct ovd_launch *launch,
                           const struct op *op, struct failure *failure)
{
    char detail[FAILURE_DETAIL_BYTES], passed[PHRASE_BYTES];
    uint32_t index = 0;

    while (index < signature->count && index < launch->slot_count &&
           accepts(&signature->parameters[index], launch->slots[index]))
        index++;
    if (index == signature->count && index == launch->slot_count)
        return false;
    describe_parameter(signature, index, launch->kernel, detail);
    if (index < launch->slot_count) {
        struct ovd_slot slot = launch->slots[index];

        describe_slot(launch, slot, op, passed);
        text_append(detail, sizeof detail, ", but the plan passes %s, which needs %s (%u bytes)",
                    passed, EXPECTED[slot.kind].type, EXPECTED[slot.kind].bytes);
    } else {
        text_append(detail, sizeof detail, ", but the plan passes nothing there");
    }
    if (signature->count != launch->slot_count)
        text_append(detail, sizeof detail, "; the kernel takes %u and the plan passes %u",
                    signature->count, launch->slot_count);
    failure_set(failure, REASON_PLANNER_FAULT, "%s", detail);
    return true;
}

bool signature_refuses(const struct signature signatures[OVD_MAX_LAUNCHES],
                       const struct ovd_plan *plan, const struct op *op, struct failure *failure)
{
    for (uint32_t i = 0; i < plan->launch_count; i++) {
        const struct ovd_launch *launch = &plan->launches[i];

        if (signatures[i].state == SIGNATURE_NO_KERNEL) {
            failure_set(failure, REASON_LAUNCH_FAULT,
                        "the plan launches %s, but the code has no extern \"C\" __global__ "
                        "function of that name",
                        launch->kernel);
            return true;
        }
        if (signatures[i].state == SIGNATURE_KNOWN &&
            refuses_launch(&signatures[i], launch, op, failure))
            return true;
    }
    return false;
}
