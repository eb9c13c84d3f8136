#include "daemon/exam/rig.h"

#include <sys/param.h>

#include "kernels/random.h"

#define ALIGN_BYTES 256
#define LINE_BYTES 128
#define GUARD_BYTES (128 << 10)
#define PASTURE_MIN_BYTES (256 << 10)
#define PASTURE_MAX_BYTES (64 << 20)

_Static_assert(RIG_TWINS + OVD_MAX_OPERANDS == DIGEST_MAX_REGIONS, "one digest takes every field");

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

/* With no arena yet, this only counts. */
static struct region take(struct rig *rig, uint64_t bytes)
{
    struct region region = {rig->arena.at ? rig->arena.at + rig->arena.bytes : NULL,
                            roundup(bytes, ALIGN_BYTES)};

    rig->arena.bytes += region.bytes;
    return region;
}

static struct region take_field(struct rig *rig, uint64_t bytes)
{
    return take(rig, GUARD_BYTES + LINE_BYTES + bytes + GUARD_BYTES);
}

static void divide(struct rig *rig)
{
    const struct execution *execution = rig->execution;

    rig->arena.bytes = rig->operand_bytes = 0;
    for (int i = 0; i < execution->op->operand_count; i++) {
        uint64_t bytes = call_operand_bytes(operand_of(rig, i));

        rig->operand_bytes += bytes;
        if (has_field(rig, i))
            rig->fields.each[i] = take_field(rig, bytes);
        if (!rig_is_output(rig, i))
            continue;
        rig->fields.each[RIG_TWINS + i] = take_field(rig, bytes);
        rig->flags[i] =
            (uint8_t *)take(rig, bytes ? (uint64_t)ovd_rows(&operand_of(rig, i)->layout) : 0).at;
        if (op_updates(execution->op, execution->problem, i))
            rig->before[i] = take(rig, bytes).at;
    }
    rig->fields.each[RIG_WORKSPACE] = take_field(rig, (uint64_t)execution->plan->workspace_bytes);
    rig->twins.workspace = take(rig, (uint64_t)rig->order->reference_plan->workspace_bytes).at;
    rig->pasture =
        take(rig, MIN(MAX(rig->operand_bytes / 4, PASTURE_MIN_BYTES), PASTURE_MAX_BYTES));
}

int rig_open(struct rig *rig, const struct execution *execution, Ovd__ChildVerdict *verdict,
             struct error *err)
{
    const struct exam_order *order = execution->exam;

    *rig = (struct rig){execution, order, order->backend->instruments, verdict, err};
    divide(rig);

    uint64_t half_free = rig->kit->free_bytes() / 2;
    uint64_t room = MIN(order->terms.memory_bytes, half_free);
    rig->arena.at = rig->arena.bytes <= room ? rig->kit->allocate(rig->arena.bytes) : NULL;
    if (!rig->arena.at) {
        order->report->no_room = true;
        *verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
        return error_set(err, ERR_LIMIT, "it needs %.1f MiB, and %s %.1f MiB",
                         (double)rig->arena.bytes / 0x1p20,
                         room == half_free ? "half of the free memory is" : "trial_memory is",
                         (double)room / 0x1p20);
    }
    divide(rig);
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
    if ((!rc || rig->order->report->finding) && check_instruments(rig))
        rc = rig->err->code;
    if (rig->arena.at)
        rig->kit->release(rig->arena.at, rig->arena.bytes);
    return rc;
}

/*
 * 0xff makes NaNs, which pass where the answer is one, and stay as they are when added to. So they
 * take turns with small numbers where kernels write, and with huge ones where they read.
 */
static int poison_of(const struct rig *rig, int field)
{
    static const int POISONS[2][2] = {{0x7f, 0xff}, {0xff, 0x3c}};

    return POISONS[field >= RIG_WORKSPACE || rig_is_output(rig, field)][rig->round % 2];
}

void rig_poison(const struct rig *rig, int field)
{
    struct region region = rig->fields.each[field];

    if (field == RIG_WORKSPACE)
        region =
            (struct region){rig->memory.workspace, (uint64_t)rig->execution->plan->workspace_bytes};
    rig->kit->set(region.at, poison_of(rig, field), region.bytes);
}

void rig_copy(const struct rig *rig, int operand, void *to, const void *from)
{
    struct error ignored; /* a copy fails only when the device has, which the instruments see */

    if (call_operand_bytes(operand_of(rig, operand)))
        rig->order->backend->copy(operand_of(rig, operand), to, from, &ignored);
}

/*
 * In odd rounds a tensor has no more alignment than the planner was promised, and starts by turns
 * at the end of a cache line and near its start.
 */
static void place_operand(struct rig *rig, int index)
{
    int64_t align = operand_of(rig, index)->align;
    int64_t least = rig->round % 4 == 1 ? LINE_BYTES - align : align;
    int64_t offset = GUARD_BYTES + (rig->round % 2 ? least : align % OVD_MAX_ALIGN);
    int twin = rig_is_output(rig, index) ? RIG_TWINS + index : index;

    rig->memory.operands[index] = rig->fields.each[index].at + offset;
    rig->twins.operands[index] = rig->fields.each[twin].at + offset;
}

void rig_digest(const struct rig *rig, bool outputs, struct digests *digests)
{
    struct regions chosen = {0};

    for (int i = 0; i <= RIG_WORKSPACE; i++) {
        if (rig_is_output(rig, i) == outputs)
            chosen.each[i] = rig->fields.each[i];
    }
    rig->kit->digest(&chosen, digests);
}

void rig_fill(struct rig *rig, unsigned round)
{
    const struct execution *execution = rig->execution;
    struct region workspace = rig->fields.each[RIG_WORKSPACE];
    struct painter painter = {rig->memory.operands, round > 0, rig->kit->paint, rig->kit->move};

    rig->round = round;
    rig->memory.workspace = workspace.at + GUARD_BYTES;
    rig->kit->set(workspace.at, poison_of(rig, RIG_WORKSPACE), workspace.bytes);
    for (int i = 0; i < execution->op->operand_count; i++) {
        if (!has_field(rig, i))
            continue;
        place_operand(rig, i);
        if (!rig_is_output(rig, i))
            rig_poison(rig, i);
        if (rig->source && (!rig_is_output(rig, i) || rig->before[i]))
            rig->kit->move(rig->memory.operands[i], rig->source->operands[i],
                           call_operand_bytes(operand_of(rig, i)));
    }
    call_share_addresses(execution->problem, rig->memory.operands);
    call_share_addresses(execution->problem, rig->twins.operands);
    if (!rig->source)
        execution->op->generate(execution->problem, &painter, rig->order->terms.seed + round);
    for (int i = 0; i < execution->op->operand_count; i++) {
        if (rig->before[i])
            rig_copy(rig, i, rig->before[i], rig->memory.operands[i]);
    }
    rig_digest(rig, false, &rig->seal);
}

static void reset_outputs(const struct rig *rig, int first_field, const struct plan_memory *memory)
{
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (rig_is_output(rig, i))
            rig_poison(rig, first_field + i);
        if (rig->before[i])
            rig_copy(rig, i, memory->operands[i], rig->before[i]);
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

int rig_run_reference(const struct rig *rig, double *us)
{
    struct execution reference = {rig->execution->op, rig->execution->problem,
                                  rig->order->reference_plan, .gpu_clock = true};

    reset_outputs(rig, RIG_TWINS, &rig->twins);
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
