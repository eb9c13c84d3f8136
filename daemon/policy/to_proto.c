#include "daemon/policy/to_proto.h"

#include "base/array.h"
#include "base/text.h"

#define SAME_DTYPE(name) ((int)OVD__DTYPE__DTYPE_##name == OVD_##name)
_Static_assert(SAME_DTYPE(F32) && SAME_DTYPE(F16) && SAME_DTYPE(BF16) && SAME_DTYPE(I32) &&
                   SAME_DTYPE(E4M3),
               "the wire numbers dtypes as the kernels do");

size_t to_proto_shape(struct proto_shape *out, const struct shape *shape)
{
    size_t count = 0;

    for (int i = 0; i < shape->op->attr_count; i++) {
        const struct op_attr *attr = &shape->op->attrs[i];
        Ovd__Attribute *attribute = &out->attributes[count];

        if (shape->values[i] == SHAPE_ANY)
            continue;
        ovd__attribute__init(attribute);
        attribute->name = (char *)attr->name;
        if (attr->words) {
            attribute->value_case = OVD__ATTRIBUTE__VALUE_WORD;
            attribute->word = (char *)attr->words[shape->values[i]];
        } else {
            attribute->value_case = OVD__ATTRIBUTE__VALUE_NUMBER;
            attribute->number = shape->values[i];
        }
        out->list[count++] = attribute;
    }
    return count;
}

Ovd__Run *to_proto_call(struct proto_call *out, const struct op *op,
                        const struct ovd_problem *problem)
{
    Ovd__Run *run = &out->message;

    ovd__run__init(run);
    run->op = (char *)op->name;
    run->tensors = out->tensor_list;
    run->scalars = out->scalar_list;
    for (int i = 0; i < op->operand_count; i++) {
        const struct ovd_operand *operand = &problem->operands[i];
        if (!operand->dtype)
            continue;

        Ovd__Tensor *tensor = run->tensors[run->n_tensors++] = &out->tensors[i];
        ovd__tensor__init(tensor);
        tensor->name = (char *)operand->name;
        tensor->offset = (uint64_t)operand->align % OVD_MAX_ALIGN;
        if (operand->in_place)
            tensor->same_as = (char *)problem->operands[operand->in_place - 1].name;
        tensor->dtype = (Ovd__Dtype)operand->dtype;
        tensor->n_sizes = tensor->n_strides = (size_t)operand->layout.rank;
        tensor->sizes = memcpy(out->sizes[i], operand->layout.size, sizeof *out->sizes);
        tensor->strides = memcpy(out->strides[i], operand->layout.stride, sizeof *out->strides);
    }
    for (int i = 0; i < op->scalar_count; i++) {
        Ovd__Scalar *scalar = run->scalars[run->n_scalars++] = &out->scalars[i];
        ovd__scalar__init(scalar);
        scalar->name = (char *)problem->scalars[i].name;
        scalar->value = problem->scalars[i].value;
    }
    return run;
}

static Ovd__TensorMap *fill_tensor_map(Ovd__TensorMap *message, const struct ovd_tensor_map *map)
{
    ovd__tensor_map__init(message);
    message->operand = (uint32_t)map->operand;
    message->offset = map->offset;
    message->n_sizes = message->n_strides = message->n_box = (size_t)map->rank;
    message->sizes = (int64_t *)map->size;
    message->strides = (int64_t *)map->stride;
    message->box = (int64_t *)map->box;
    message->swizzle_bytes = (uint32_t)map->swizzle_bytes;
    message->l2_promotion_bytes = (uint32_t)map->l2_promotion_bytes;
    return message;
}

static Ovd__Launch *fill_launch(struct proto_launch *out, const struct ovd_launch *launch)
{
    Ovd__Launch *message = &out->message;

    ovd__launch__init(message);
    message->kernel = (char *)launch->kernel;
    message->n_grid = message->n_block = ARRAY_COUNT(launch->grid);
    message->grid = (uint32_t *)launch->grid;
    message->block = (uint32_t *)launch->block;
    message->shared_bytes = launch->shared_bytes;
    message->early_start = launch->early_start != 0;
    message->n_slots = launch->slot_count;
    message->slots = out->slot_list;
    for (uint32_t i = 0; i < launch->slot_count; i++) {
        Ovd__Slot *slot = out->slot_list[i] = &out->slots[i];
        ovd__slot__init(slot);
        slot->kind = (uint32_t)launch->slots[i].kind;
        slot->value = launch->slots[i].value;
        if (slot->kind == OVD_SLOT_TENSOR_MAP)
            slot->tensor_map =
                fill_tensor_map(&out->tensor_maps[slot->value], &launch->tensor_maps[slot->value]);
    }
    return message;
}

size_t to_proto_launches(struct proto_launches *out, const struct ovd_plan *plan)
{
    for (uint32_t i = 0; i < plan->launch_count; i++)
        out->list[i] = fill_launch(&out->launches[i], &plan->launches[i]);
    return plan->launch_count;
}

Ovd__Settings to_proto_settings(const struct policy_settings *settings)
{
    Ovd__Settings message = OVD__SETTINGS__INIT;

    message.compile_timeout_ms = settings->compile_timeout_ms;
    message.compile_memory_bytes = settings->compile_memory_bytes;
    message.launch_timeout_ms = settings->launch_timeout_ms;
    message.first_call = (char *)policy_first_call_words[settings->first_call];
    message.trial_memory_bytes = settings->trial_memory_bytes;
    message.max_local_bytes = settings->max_local_bytes;
    message.audit_ppm = (uint32_t)settings->audit_ppm;
    message.audit_auto = settings->audit_auto;
    message.allow_ptx = settings->allow_ptx;
    message.allow_nondeterministic = settings->allow_nondeterministic;
    message.allow_slower = settings->allow_slower;
    message.run = (char *)policy_run_words[settings->run];
    return message;
}

Ovd__Error to_proto_error(struct error *err)
{
    Ovd__Error error = OVD__ERROR__INIT;

    error.code = (Ovd__ErrorCode)-err->code;
    error.message = text_sanitize(err->message, false);
    return error;
}

Ovd__Override to_proto_override(const struct override *override)
{
    Ovd__Override message = OVD__OVERRIDE__INIT;

    message.name = (char *) override->name;
    message.op = (char *) override->op->name;
    message.backend = (char *)backend_name(override->backend);
    message.priority = override->priority;
    message.path = text_sanitize(override->path, true);
    message.description = override->description;
    message.hash = (char *) override->hash;
    message.shipped = override->shipped;
    return message;
}

Ovd__Overrides *to_proto_overrides(struct proto_overrides *out, const struct registry *registry)
{
    ovd__overrides__init(&out->message);
    for (size_t i = 0; i < registry->count; i++) {
        out->overrides[i] = to_proto_override(registry->overrides[i]);
        out->list[i] = &out->overrides[i];
    }
    out->message.overrides = out->list;
    out->message.n_overrides = registry->count;
    out->message.problems = registry->problems;
    out->message.n_problems = registry->problem_count;
    return &out->message;
}
