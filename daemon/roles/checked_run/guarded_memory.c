#include "daemon/roles/checked_run/guarded_memory.h"

#include <sys/param.h>

#include "kernels/check/random.h"
#include "kernels/contract/layout.h"

static const struct ovd_operand *operand_of(const struct guarded_memory *guarded, int index)
{
    return &guarded->execution->problem->operands[index];
}

bool guarded_is_output(const struct guarded_memory *guarded, int buffer)
{
    return buffer < guarded->execution->op->operand_count && operand_of(guarded, buffer)->dtype &&
           guarded->execution->op->operands[buffer].output;
}

/* An input that is written in place lies in its output's buffer, and is reset along with it. */
static bool has_buffer(const struct guarded_memory *guarded, int index)
{
    return operand_of(guarded, index)->dtype &&
           call_replaced_by(guarded->execution->problem, index) < 0;
}

int guarded_open(struct guarded_memory *guarded, const struct execution *execution,
                 struct arena_memory *memory, const struct plan_memory *source,
                 Ovd__ChildVerdict *verdict, struct error *err)
{
    const struct check_request *request = execution->launch_context;

    *guarded = (struct guarded_memory){execution, request, request->backend->primitives,
                                       verdict,   err,     .source = source};
    if (arena_open(&guarded->arena, memory, execution, !source, err)) {
        request->report->no_room = true;
        *verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
        return err->code;
    }
    guarded->expected.workspace = guarded->arena.reference_workspace;
    return 0;
}

/* A failure of the device's primitives voids any finding, and ends the process. */
static int check_device(const struct guarded_memory *guarded)
{
    int rc = guarded->device->synchronize(guarded->err);

    if (rc) {
        guarded->request->report->finding = FINDING_NONE;
        *guarded->verdict = OVD__CHILD_VERDICT__CHILD_BROKEN;
    }
    return rc;
}

int guarded_finish(const struct guarded_memory *guarded, int rc)
{
    /* After a failed launch, every later operation fails too. Keep the launch's error then. */
    if ((!rc || guarded->request->report->finding || guarded->request->report->no_room) &&
        check_device(guarded))
        return guarded->err->code;
    return rc;
}

/*
 * The byte that a buffer is filled with. 0xff makes NaNs, which expose most faults. But an
 * unwritten NaN passes where the answer is NaN, and adding to a NaN leaves it unchanged. So rounds
 * alternate it with 0x3c (small numbers) where kernels write, and with 0x7f (huge ones) where they
 * read.
 */
static int poison_of(const struct guarded_memory *guarded, int buffer)
{
    static const int POISONS[2][2] = {{0x7f, 0xff}, {0xff, 0x3c}};

    return POISONS[buffer >= BUFFER_WORKSPACE || guarded_is_output(guarded, buffer)]
                  [guarded->round % 2];
}

void guarded_poison(const struct guarded_memory *guarded, int buffer)
{
    struct region region = guarded->arena.buffers.each[buffer];

    if (buffer == BUFFER_WORKSPACE)
        region = (struct region){guarded->actual.workspace,
                                 (uint64_t)guarded->execution->plan->workspace_bytes};
    guarded->device->set(region.at, poison_of(guarded, buffer), region.bytes);
}

void guarded_copy(const struct guarded_memory *guarded, int operand, void *to, const void *from)
{
    const struct ovd_operand *tensor = operand_of(guarded, operand);
    struct region buffer = guarded->arena.buffers.each[operand];
    int64_t bytes = (int64_t)call_operand_bytes(tensor);
    int64_t start = buffer.at - (char *)guarded->actual.operands[operand];
    int64_t first = MAX(start, 0), end = MIN(start + (int64_t)buffer.bytes, bytes);
    struct error ignored; /* a failed copy means a failed device, which is noticed later */

    if (bytes && layout_is_dense(&tensor->layout))
        guarded->device->copy_within((char *)to + first, (const char *)from + first,
                                     (uint64_t)(end - first));
    else if (bytes)
        guarded->request->backend->copy(tensor, to, from, &ignored);
}

/*
 * The offset at which a tensor or the workspace starts in its buffer. It has the alignment that the
 * planner was promised. Between guards it has no more than that in odd rounds, and starts by turns
 * at the end of a cache line and near its start.
 */
static int64_t start_in_buffer(const struct guarded_memory *guarded, int buffer)
{
    const struct alias *alias = &guarded->arena.aliases[buffer];
    bool is_workspace = buffer == BUFFER_WORKSPACE;
    int64_t align = is_workspace ? PLAN_WORKSPACE_ALIGN : operand_of(guarded, buffer)->align;
    /* An alignment under the largest is exact: the address is an odd multiple of it. */
    int64_t odd = align < OVD_MAX_ALIGN ? align : 0, period = align + odd;
    uint64_t room =
        alias->whole ? alias_whole_bytes(alias) : guarded->arena.buffers.each[buffer].bytes;

    room -= is_workspace ? (uint64_t)guarded->execution->plan->workspace_bytes
                         : call_operand_bytes(operand_of(guarded, buffer));
    if (guarded->arena.placements[buffer] == PLACED_AT_END)
        return ((int64_t)room - odd) / period * period + odd;
    if (guarded->arena.placements[buffer] == PLACED_AT_START)
        return odd;
    if (is_workspace || guarded->round % 2 == 0)
        return ARENA_GUARD_BYTES + odd;
    return ARENA_GUARD_BYTES + (guarded->round % 4 == 1 ? ARENA_LINE_BYTES - align : align);
}

/* An output's window cannot move, so the tensor is moved until the slice lies in the window. */
void guarded_select(struct guarded_memory *guarded, int64_t slice, bool with_whole)
{
    const struct arena *arena = &guarded->arena;

    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (!guarded_is_output(guarded, i))
            continue;

        struct offset_range part = slicing_range(&arena->slicing, i, slice);
        int64_t skipped = part.first * ovd_dtype_bytes(operand_of(guarded, i)->dtype);
        int64_t start = start_in_buffer(guarded, i);

        if (arena->aliases[i].reach)
            start -= skipped - skipped % ARENA_ALIGN_BYTES;
        guarded->actual.operands[i] = arena->buffers.each[i].at + start;
        guarded->expected.operands[i] = arena->buffers.each[BUFFER_EXPECTED + i].at + start;
        guarded->parts[i] =
            with_whole || arena->slicing.is_cut[i] ? part : (struct offset_range){0};
    }
    call_share_addresses(guarded->execution->problem, guarded->actual.operands);
    call_share_addresses(guarded->execution->problem, guarded->expected.operands);
}

/*
 * The whole words inside the part of an output that is checked. Bytes outside that part may differ
 * from run to run.
 */
static struct region part_of(const struct guarded_memory *guarded, int output)
{
    char *start = guarded->actual.operands[output];
    int bytes = ovd_dtype_bytes(operand_of(guarded, output)->dtype);
    char *first = start + guarded->parts[output].first * bytes;
    char *end = start + guarded->parts[output].end * bytes;

    first += -(uintptr_t)first % 8;
    return (struct region){first, end > first ? (uint64_t)(end - first) / 8 * 8 : 0};
}

void guarded_digest(const struct guarded_memory *guarded, bool outputs, struct digests *digests)
{
    struct regions chosen = {0};

    for (int i = 0; i <= BUFFER_WORKSPACE; i++) {
        if (guarded_is_output(guarded, i) == outputs)
            chosen.each[i] = outputs && guarded->arena.slicing.count > 1
                                 ? part_of(guarded, i)
                                 : guarded->arena.buffers.each[i];
    }
    guarded->device->digest(&chosen, digests);
}

/* Which elements repeat, in a tensor that starts `start` bytes into an alias. */
static struct repetition repetition_of(const struct guarded_memory *guarded, int index,
                                       const struct alias *alias, int64_t start)
{
    int64_t bytes = ovd_dtype_bytes(operand_of(guarded, index)->dtype);
    int64_t first = ((int64_t)alias->head - start) / bytes, period = (int64_t)alias->period / bytes;

    /* A tensor that lies at the end of its alias may start past the head. */
    return (struct repetition){{MAX(first, 0), first + period * (int64_t)alias->repeats}, period};
}

void guarded_fill(struct guarded_memory *guarded, unsigned round)
{
    const struct execution *execution = guarded->execution;
    const struct arena *arena = &guarded->arena;
    struct region workspace = arena->buffers.each[BUFFER_WORKSPACE];
    void *data[OVD_MAX_OPERANDS] = {0};
    struct filler filler = {data, round, guarded->device->fill, guarded->device->copy};

    guarded->round = round;
    guarded->actual.workspace = workspace.at + start_in_buffer(guarded, BUFFER_WORKSPACE);
    guarded->device->set(workspace.at, poison_of(guarded, BUFFER_WORKSPACE), workspace.bytes);
    for (int i = 0; i < execution->op->operand_count; i++) {
        const struct alias *alias = &arena->aliases[i];

        if (arena->before[i]) {
            data[i] = arena->before[i];
            filler.repetitions[i] = repetition_of(guarded, i, &arena->before_aliases[i], 0);
        } else if (has_buffer(guarded, i) && !guarded_is_output(guarded, i)) {
            int64_t start = start_in_buffer(guarded, i);

            data[i] = (alias->whole ? alias->whole : arena->buffers.each[i].at) + start;
            guarded->actual.operands[i] = guarded->expected.operands[i] = data[i];
            filler.repetitions[i] = repetition_of(guarded, i, alias, start);
            guarded_poison(guarded, i);
        }
        if (guarded->source && data[i])
            guarded->device->copy(data[i], guarded->source->operands[i],
                                  call_operand_bytes(operand_of(guarded, i)));
        if (operand_of(guarded, i)->in_place)
            filler.repetitions[operand_of(guarded, i)->in_place - 1] = filler.repetitions[i];
    }
    call_share_addresses(execution->problem, data);
    if (!guarded->source)
        execution->op->generate(execution->problem, &filler,
                                guarded->request->options.seed + round);
    guarded_digest(guarded, false, &guarded->input_digests);
}

static void reset_outputs(const struct guarded_memory *guarded, int first_buffer,
                          const struct plan_memory *memory)
{
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (guarded_is_output(guarded, i))
            guarded_poison(guarded, first_buffer + i);
        if (guarded->arena.before[i])
            guarded_copy(guarded, i, memory->operands[i], guarded->arena.before[i]);
    }
}

void guarded_reset(const struct guarded_memory *guarded, int workspace_byte)
{
    reset_outputs(guarded, 0, &guarded->actual);
    guarded->device->set(guarded->actual.workspace, workspace_byte,
                         (uint64_t)guarded->execution->plan->workspace_bytes);
}

/* Timing by the GPU's clock takes three more calls of the driver, so most cases do without. */
static bool is_timed(const struct guarded_memory *guarded)
{
    return guarded->source || guarded->request->options.timed;
}

int guarded_launch(const struct guarded_memory *guarded, struct execution execution, double *us)
{
    execution.gpu_clock = is_timed(guarded) && execution.phase == PHASE_KERNEL;
    return check_device(guarded)
               ? guarded->err->code
               : guarded->request->backend->launch(&execution, &guarded->actual, us,
                                                   guarded->verdict, guarded->err);
}

int guarded_run_reference(const struct guarded_memory *guarded, bool timed, double *us)
{
    const struct op_reference *kernels = guarded->request->reference;
    struct ovd_plan plan = *guarded->request->reference_plan;
    struct execution reference = {guarded->execution->op, guarded->execution->problem, &plan,
                                  .gpu_clock = is_timed(guarded)};

    if (!timed && kernels->narrow && guarded->arena.slicing.count > 1)
        kernels->narrow(reference.problem, guarded->parts, &plan);
    reset_outputs(guarded, BUFFER_EXPECTED, &guarded->expected);
    if (!guarded->request->backend->launch(&reference, &guarded->expected, us, guarded->verdict,
                                           guarded->err))
        return 0;
    if (*guarded->verdict == OVD__CHILD_VERDICT__CHILD_FAULT)
        *guarded->verdict = OVD__CHILD_VERDICT__CHILD_BROKEN;
    return error_set(guarded->err, guarded->err->code, "the reference failed: %s",
                     guarded->err->message);
}

int guarded_report(const struct guarded_memory *guarded, enum finding finding, const char *format,
                   ...)
{
    char text[ERROR_MESSAGE_BYTES];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    guarded->request->report->finding = finding;
    *guarded->verdict = OVD__CHILD_VERDICT__CHILD_FAULT;
    return error_set(guarded->err, ERR_DEVICE, "%s", text);
}
