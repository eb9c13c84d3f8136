/*
 * The device screens the outputs against the reference's. That can only raise a doubt, as neither
 * side is exact, so the op's own check against fp64 has the last word.
 */
#include <stdlib.h>

#include "daemon/exam/inspect.h"
#include "kernels/accuracy.h"
#include "kernels/dtype.h"
#include "kernels/op_data.h"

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
    struct screening screening = {operand->layout,
                                  ovd_rows(&operand->layout),
                                  operand->dtype,
                                  tolerance_of(rig->execution, output),
                                  dtype_tolerance(operand->dtype),
                                  dtype_floor(operand->dtype),
                                  rig->memory.operands[output],
                                  rig->twins.operands[output],
                                  rig->flags[output]};

    rig->kit->set(screening.flags, 0, (uint64_t)screening.rows);
    return rig->kit->screen(&screening);
}

/* The copies that the judge has made. */
struct fetched {
    void *copies[3 * OVD_MAX_OPERANDS];
    int count;
    bool short_of_memory;
};

/* NULL stays NULL. */
static void *fetch(const struct rig *rig, void *from, uint64_t bytes, struct fetched *fetched)
{
    if (!from || rig->kit == &instruments_host)
        return from;

    void *copy = fetched->copies[fetched->count++] = malloc(bytes + 1);
    if (copy)
        rig->kit->move(copy, from, bytes);
    fetched->short_of_memory |= !copy;
    return copy;
}

static int judge(const struct rig *rig)
{
    const struct execution *execution = rig->execution;
    struct accuracy accuracy = {.discreet = rig->source != NULL};
    struct fetched fetched = {0};
    struct op_data data = {0};

    for (int i = 0; i < execution->op->operand_count; i++) {
        const struct ovd_operand *operand = &execution->problem->operands[i];
        uint64_t bytes = call_operand_bytes(operand);

        data.now[i] = fetch(rig, rig->memory.operands[i], bytes, &fetched);
        data.before[i] = fetch(rig, rig->before[i], bytes, &fetched);
        if (bytes)
            data.suspects[i] =
                fetch(rig, rig->flags[i], (uint64_t)ovd_rows(&operand->layout), &fetched);
    }
    if (!fetched.short_of_memory)
        execution->op->verify(execution->problem, &data, &accuracy);
    for (int i = 0; i < fetched.count; i++)
        free(fetched.copies[i]);
    if (fetched.short_of_memory) {
        *rig->verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
        return error_set(rig->err, ERR_LIMIT, "there is no host memory to check the result in");
    }
    return accuracy.failed ? rig_find(rig, FINDING_WRONG, "%s", accuracy.first_wrong) : 0;
}

int inspect_results(const struct rig *rig, double *reference_us)
{
    bool doubted = false;

    if (rig_run_reference(rig, reference_us))
        return rig->err->code;
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (rig_is_output(rig, i) && call_operand_bytes(&rig->execution->problem->operands[i]))
            doubted |= screen(rig, i);
    }
    return doubted ? judge(rig) : 0;
}
