#include "daemon/roles/checked_run/guarded_memory.h"

#include <sys/param.h>

#include "kernels/check/random.h"
#include "kernels/contract/layout.h"

static const struct ovd_operand *operand_of(const struct rig *rig, int index)
{
    return &rig->execution->problem->operands[index];
}

bool rig_is_output(const struct rig *rig, int field)
{
    return field < rig->execution->op->operand_count && operand_of(rig, field)->dtype &&
           rig->execution->op->operands[field].output;
}

/* An input that is written over lies in its output's field, and is put back as that is. */
static bool has_field(const struct rig *rig, int index)
{
    return operand_of(rig, index)->dtype && call_replaced_by(rig->execution->problem, index) < 0;
}

int rig_open(struct rig *rig, const struct execution *execution, const struct plan_memory *source,
             Ovd__ChildVerdict *verdict, struct error *err)
{
    const struct check_order *order = execution->exam;

    *rig =
        (struct rig){execution, order, order->backend->instruments, verdict, err, .source = source};
    if (arena_open(&rig->arena, execution, !source, err)) {
        order->report->no_room = true;
        *verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
        return err->code;
    }
    rig->twins.workspace = rig->arena.reference_workspace;
    return 0;
}

static int check_instruments(const struct rig *rig)
{
    int rc = rig->kit->trouble(rig->err);

    if (rc) {
        rig->order->report->finding = FINDING_NONE;
        *rig->verdict = OVD__CHILD_VERDICT__CHILD_BROKEN;
    }
    return rc;
}

int rig_close(struct rig *rig, int rc)
{
    /* After a launch has failed, so does all else, and the launch is to blame. */
    if ((!rc || rig->order->report->finding || rig->order->report->no_room) &&
        check_instruments(rig))
        rc = rig->err->code;
    arena_close(&rig->arena, rig->kit);
    return rc;
}

/*
 * 0xff makes NaNs, which pass where the answer is one, and stay as they are when added to. So they
 * take turns with small numbers where kernels write, and with huge ones where they read.
 */
static int poison_of(const struct rig *rig, int field)
{
    static const int POISONS[2][2] = {{0x7f, 0xff}, {0xff, 0x3c}};

    return POISONS[field >= FIELD_WORKSPACE || rig_is_output(rig, field)][rig->round % 2];
}

void rig_poison(const struct rig *rig, int field)
{
    struct region region = rig->arena.fields.each[field];

    if (field == FIELD_WORKSPACE)
        region =
            (struct region){rig->memory.workspace, (uint64_t)rig->execution->plan->workspace_bytes};
    rig->kit->set(region.at, poison_of(rig, field), region.bytes);
}

void rig_copy(const struct rig *rig, int operand, void *to, const void *from)
{
    const struct ovd_operand *tensor = operand_of(rig, operand);
    struct region field = rig->arena.fields.each[operand];
    int64_t bytes = (int64_t)call_operand_bytes(tensor);
    int64_t start = field.at - (char *)rig->memory.operands[operand];
    int64_t first = MAX(start, 0), end = MIN(start + (int64_t)field.bytes, bytes);
    struct error ignored; /* a copy fails only when the device has, which the instruments see */

    if (end - first < bytes && layout_is_dense(&tensor->layout))
        rig->kit->move((char *)to + first, (const char *)from + first, (uint64_t)(end - first));
    else if (bytes)
        rig->order->backend->copy(tensor, to, from, &ignored);
}

/*
 * Where in its field a tensor starts. In odd rounds it has no more alignment than the planner was
 * promised, and starts by turns at the end of a cache line and near its start.
 */
static int64_t start_in_field(const struct rig *rig, int index)
{
    int64_t align = operand_of(rig, index)->align;
    int64_t least = rig->round % 4 == 1 ? ARENA_LINE_BYTES - align : align;

    return ARENA_GUARD_BYTES + (rig->round % 2 ? least : align % OVD_MAX_ALIGN);
}

/* A window stays where it is, and the tensor moves so that the slice lies in it. */
void rig_select(struct rig *rig, int64_t slice, bool with_whole)
{
    const struct arena *arena = &rig->arena;

    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (!rig_is_output(rig, i))
            continue;

        struct offset_range part = slicing_range(&arena->slicing, i, slice);
        int64_t skipped = part.first * ovd_dtype_bytes(operand_of(rig, i)->dtype);
        int64_t start = start_in_field(rig, i);

        if (arena->aliases[i].own.at)
            start -= skipped - skipped % ARENA_ALIGN_BYTES;
        rig->memory.operands[i] = arena->fields.each[i].at + start;
        rig->twins.operands[i] = arena->fields.each[FIELD_TWINS + i].at + start;
        rig->parts[i] = with_whole || arena->slicing.is_cut[i] ? part : (struct offset_range){0};
    }
    call_share_addresses(rig->execution->problem, rig->memory.operands);
    call_share_addresses(rig->execution->problem, rig->twins.operands);
}

/* The whole words within the part that is checked. What lies outside may differ from run to run. */
static struct region part_of(const struct rig *rig, int output)
{
    char *start = rig->memory.operands[output];
    int bytes = ovd_dtype_bytes(operand_of(rig, output)->dtype);
    char *first = start + rig->parts[output].first * bytes;
    char *end = start + rig->parts[output].end * bytes;

    first += -(uintptr_t)first % 8;
    return (struct region){first, end > first ? (uint64_t)(end - first) / 8 * 8 : 0};
}

void rig_digest(const struct rig *rig, bool outputs, struct digests *digests)
{
    struct regions chosen = {0};

    for (int i = 0; i <= FIELD_WORKSPACE; i++) {
        if (rig_is_output(rig, i) == outputs)
            chosen.each[i] = outputs && rig->arena.slicing.count > 1 ? part_of(rig, i)
                                                                     : rig->arena.fields.each[i];
    }
    rig->kit->digest(&chosen, digests);
}

/* Of a tensor that starts this many bytes into an alias. */
static struct repetition repetition_of(const struct rig *rig, int index, const struct alias *alias,
                                       int64_t start)
{
    int64_t bytes = ovd_dtype_bytes(operand_of(rig, index)->dtype);
    int64_t first = ((int64_t)alias->head - start) / bytes, period = (int64_t)alias->period / bytes;

    return (struct repetition){{first, first + period * (int64_t)alias->repeats}, period};
}

void rig_fill(struct rig *rig, unsigned round)
{
    const struct execution *execution = rig->execution;
    const struct arena *arena = &rig->arena;
    struct region workspace = arena->fields.each[FIELD_WORKSPACE];
    void *data[OVD_MAX_OPERANDS] = {0};
    struct painter painter = {data, round > 0, rig->kit->paint, rig->kit->move};

    rig->round = round;
    rig->memory.workspace = workspace.at + ARENA_GUARD_BYTES;
    rig->kit->set(workspace.at, poison_of(rig, FIELD_WORKSPACE), workspace.bytes);
    for (int i = 0; i < execution->op->operand_count; i++) {
        const struct alias *alias = &arena->aliases[i];
        int64_t start = start_in_field(rig, i);

        if (arena->before[i]) {
            data[i] = arena->before[i];
            painter.repetitions[i] = repetition_of(rig, i, &arena->before_aliases[i], 0);
        } else if (has_field(rig, i) && !rig_is_output(rig, i)) {
            data[i] = (alias->whole ? alias->whole : arena->fields.each[i].at) + start;
            rig->memory.operands[i] = rig->twins.operands[i] = data[i];
            painter.repetitions[i] = repetition_of(rig, i, alias, start);
            rig_poison(rig, i);
        }
        if (rig->source && data[i])
            rig->kit->move(data[i], rig->source->operands[i],
                           call_operand_bytes(operand_of(rig, i)));
        if (operand_of(rig, i)->in_place)
            painter.repetitions[operand_of(rig, i)->in_place - 1] = painter.repetitions[i];
    }
    call_share_addresses(execution->problem, data);
    if (!rig->source)
        execution->op->generate(execution->problem, &painter, rig->order->terms.seed + round);
    rig_digest(rig, false, &rig->seal);
}

static void reset_outputs(const struct rig *rig, int first_field, const struct plan_memory *memory)
{
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (rig_is_output(rig, i))
            rig_poison(rig, first_field + i);
        if (rig->arena.before[i])
            rig_copy(rig, i, memory->operands[i], rig->arena.before[i]);
    }
}

void rig_reset(const struct rig *rig, int litter)
{
    reset_outputs(rig, 0, &rig->memory);
    rig->kit->set(rig->memory.workspace, litter, (uint64_t)rig->execution->plan->workspace_bytes);
}

int rig_launch(const struct rig *rig, enum phase phase, double *us)
{
    struct execution execution = *rig->execution;

    execution.phase = phase;
    execution.gpu_clock = true;
    return check_instruments(rig)
               ? rig->err->code
               : rig->order->backend->launch(&execution, &rig->memory, us, rig->verdict, rig->err);
}

int rig_run_reference(const struct rig *rig, bool timed, double *us)
{
    const struct op_reference *kernels = rig->order->reference;
    struct ovd_plan plan = *rig->order->reference_plan;
    struct execution reference = {rig->execution->op, rig->execution->problem, &plan,
                                  .gpu_clock = true};

    if (!timed && kernels->narrow && rig->arena.slicing.count > 1)
        kernels->narrow(reference.problem, rig->parts, &plan);
    reset_outputs(rig, FIELD_TWINS, &rig->twins);
    if (check_instruments(rig))
        return rig->err->code;
    if (!rig->order->backend->launch(&reference, &rig->twins, us, rig->verdict, rig->err))
        return 0;
    if (*rig->verdict == OVD__CHILD_VERDICT__CHILD_FAULT)
        *rig->verdict = OVD__CHILD_VERDICT__CHILD_BROKEN;
    return error_set(rig->err, rig->err->code, "the reference failed: %s", rig->err->message);
}

int rig_find(const struct rig *rig, enum finding finding, const char *format, ...)
{
    char text[ERROR_MESSAGE_BYTES];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    rig->order->report->finding = finding;
    *rig->verdict = OVD__CHILD_VERDICT__CHILD_FAULT;
    return error_set(rig->err, ERR_DEVICE, "%s", text);
}
