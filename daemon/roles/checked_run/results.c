/*
 * The device screens the outputs against the reference's. That can only raise a doubt, as neither
 * side is exact, so the op's own check against fp64 has the last word.
 */
#include "daemon/roles/checked_run/inspect.h"
#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/contract/dtype.h"

static double tolerance_of(const struct execution *execution, int output)
{
    const struct ovd_operand *operands = execution->problem->operands;
    int coarsest = execution->op->operands[output].coarsest;
    double tolerance = dtype_tolerance(coarsest ? coarsest : operands[output].dtype);

    for (int i = 0; i < execution->op->operand_count; i++) {
        if (execution->op->operands[output].coarsened_by >> i & 1 && operands[i].dtype)
            tolerance = fmax(tolerance, dtype_tolerance(operands[i].dtype));
    }
    return tolerance;
}

static bool screen(const struct rig *rig, int output)
{
    const struct ovd_operand *operand = &rig->execution->problem->operands[output];
    int64_t rows = ovd_rows(&operand->layout);
    struct offset_range among = slicing_rows(&operand->layout, rig->parts[output]);
    struct screening screening = {operand->layout,
                                  among.first,
                                  among.end,
                                  rig->parts[output],
                                  operand->dtype,
                                  tolerance_of(rig->execution, output),
                                  dtype_tolerance(operand->dtype),
                                  dtype_floor(operand->dtype),
                                  rig->memory.operands[output],
                                  rig->twins.operands[output],
                                  rig->arena.flags[output]};

    rig->kit->set(screening.flags, 0, (uint64_t)rows);
    return rig->kit->screen(&screening);
}

/* The judge's copies in host memory. Only the pages that are copied to take any. */
struct fetched {
    struct alias copies[3 * OVD_MAX_OPERANDS];
    int count;
    bool short_of_memory;
};

/* Copies the bytes from `first` up to `end`, of so many. NULL stays NULL. */
static void *fetch_part(const struct rig *rig, char *from, uint64_t bytes, struct offset_range part,
                        struct fetched *fetched)
{
    if (!from || rig->kit == &instruments_host)
        return from;

    char *copy = instruments_host.reserve(bytes + 1);
    fetched->copies[fetched->count++].taken = (struct region){copy, bytes + 1};
    if (copy)
        rig->kit->move(copy + part.first, from + part.first, (uint64_t)(part.end - part.first));
    fetched->short_of_memory |= !copy;
    return copy;
}

static void *fetch(const struct rig *rig, void *from, uint64_t bytes, struct fetched *fetched)
{
    return fetch_part(rig, from, bytes, (struct offset_range){0, (long long)bytes}, fetched);
}

/* Data that repeat on the device repeat in the copy, which takes no more memory than they do. */
static void *fetch_input(const struct rig *rig, char *from, uint64_t bytes,
                         const struct alias *alias, struct fetched *fetched)
{
    if (!alias->whole || rig->kit == &instruments_host)
        return fetch(rig, from, bytes, fetched);

    struct alias *copy = &fetched->copies[fetched->count++];
    *copy = (struct alias){alias->head, alias->period, alias->repeats, alias->tail};
    if (!alias_open_periodic(&instruments_host, copy)) {
        fetched->short_of_memory = true;
        return NULL;
    }
    rig->kit->move(copy->own.at, alias->own.at, alias->own.bytes);
    return copy->whole + (from - alias->whole);
}

static void fetch_operand(const struct rig *rig, int index, struct op_data *data,
                          struct fetched *fetched)
{
    const struct arena *arena = &rig->arena;
    const struct ovd_operand *operand = &rig->execution->problem->operands[index];
    uint64_t bytes = call_operand_bytes(operand);
    int size = ovd_dtype_bytes(operand->dtype);
    struct offset_range part = {rig->parts[index].first * size, rig->parts[index].end * size};

    if (rig_is_output(rig, index))
        data->now[index] = fetch_part(rig, rig->memory.operands[index], bytes, part, fetched);
    else if (call_replaced_by(rig->execution->problem, index) < 0)
        data->now[index] =
            fetch_input(rig, rig->memory.operands[index], bytes, &arena->aliases[index], fetched);
    data->before[index] =
        fetch_input(rig, arena->before[index], bytes, &arena->before_aliases[index], fetched);
    if (bytes)
        data->suspects[index] =
            fetch(rig, arena->flags[index], (uint64_t)ovd_rows(&operand->layout), fetched);
}

static int judge(const struct rig *rig)
{
    const struct execution *execution = rig->execution;
    struct accuracy_part parts[OVD_MAX_OPERANDS + 1] = {0}, *part = parts;
    struct accuracy accuracy = {.discreet = rig->source != NULL,
                                .parts = rig->arena.is_aliased ? parts : NULL};
    struct fetched fetched = {0};
    struct op_data data = {0};

    for (int i = 0; i < execution->op->operand_count; i++) {
        fetch_operand(rig, i, &data, &fetched);
        if (rig_is_output(rig, i))
            *part++ = (struct accuracy_part){&execution->problem->operands[i], rig->parts[i]};
    }
    call_share_addresses(execution->problem, data.now);
    if (!fetched.short_of_memory)
        execution->op->verify(execution->problem, &data, &accuracy);
    for (int i = 0; i < fetched.count; i++)
        alias_close(&instruments_host, &fetched.copies[i]);
    if (fetched.short_of_memory) {
        *rig->verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
        return error_set(rig->err, ERR_LIMIT, "there is no host memory to check the result in");
    }
    return accuracy.failed ? rig_find(rig, FINDING_WRONG, "%s", accuracy.first_wrong) : 0;
}

int inspect_results(const struct rig *rig, double *reference_us)
{
    bool doubted = false;

    if (rig_run_reference(rig, false, reference_us))
        return rig->err->code;
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (rig_is_output(rig, i) && call_operand_bytes(&rig->execution->problem->operands[i]))
            doubted |= screen(rig, i);
    }
    return doubted ? judge(rig) : 0;
}
