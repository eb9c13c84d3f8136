#include "daemon/roles/checked_run/results.h"

#include "daemon/roles/backend/host_primitives.h"
#include "daemon/roles/checked_run/suspects.h"
#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/contract/dtype.h"

/* What the comparison with the reference found in one output. */
struct suspicion {
    bool has_far_rows, flips_too_often;
};

static struct op_noise noise_of(const struct guarded_memory *guarded, int output)
{
    const struct execution *execution = guarded->execution;

    if (!execution->op->noise)
        return (struct op_noise){.relative = dtype_tolerance(OVD_F32)};
    return execution->op->noise(execution->problem, output, guarded->source ? 0 : guarded->round);
}

/* Compares one output with the reference's on the device, and flags the rows that differ. */
static struct suspicion compare(const struct guarded_memory *guarded, int output)
{
    const struct ovd_operand *operand = &guarded->execution->problem->operands[output];
    struct offset_range among = slicing_rows(&operand->layout, guarded->parts[output]);
    struct op_noise noise = noise_of(guarded, output);
    struct comparison comparison = {operand->layout,
                                    among.first,
                                    among.end,
                                    guarded->parts[output],
                                    operand->dtype,
                                    .got = guarded->actual.operands[output],
                                    .expected = guarded->expected.operands[output],
                                    .flags = guarded->arena.flags[output]};

    suspects_set_margins(&comparison, noise);
    guarded->device->set(comparison.flags, 0, (uint64_t)ovd_rows(&operand->layout));

    struct differences found = guarded->device->compare(&comparison);
    return (struct suspicion){found.far_tiles > 0,
                              suspects_flip_too_often(&comparison, noise, found)};
}

/* Copies of device tensors in host memory. Only the pages that are written take memory. */
struct fetched {
    struct alias copies[3 * OVD_MAX_OPERANDS];
    int count;
    bool short_of_memory;
};

/* Copies only the bytes in `part`, of a tensor of `bytes`. A host tensor is not copied at all. */
static void *fetch_part(const struct guarded_memory *guarded, char *from, uint64_t bytes,
                        struct offset_range part, struct fetched *fetched)
{
    if (!from || guarded->device == &host_primitives)
        return from;

    char *copy = host_primitives.reserve(bytes + 1);
    fetched->copies[fetched->count++].taken = (struct region){copy, bytes + 1};
    if (copy)
        guarded->device->copy(copy + part.first, from + part.first,
                              (uint64_t)(part.end - part.first));
    fetched->short_of_memory |= !copy;
    return copy;
}

static void *fetch(const struct guarded_memory *guarded, void *from, uint64_t bytes,
                   struct fetched *fetched)
{
    return fetch_part(guarded, from, bytes, (struct offset_range){0, (long long)bytes}, fetched);
}

/* If the input is an alias, so is its copy, which then takes no more memory than the original. */
static void *fetch_input(const struct guarded_memory *guarded, char *from, uint64_t bytes,
                         const struct alias *alias, struct fetched *fetched)
{
    if (!alias->whole || guarded->device == &host_primitives)
        return fetch(guarded, from, bytes, fetched);

    struct alias *copy = &fetched->copies[fetched->count++];
    *copy = (struct alias){alias->head, alias->period, alias->repeats, alias->tail};
    if (!alias_open_periodic(&host_primitives, copy)) {
        fetched->short_of_memory = true;
        return NULL;
    }
    guarded->device->copy(copy->own.at, alias->own.at, alias->own.bytes);
    return copy->whole + (from - alias->whole);
}

static void fetch_operand(const struct guarded_memory *guarded, int index, struct op_data *data,
                          struct fetched *fetched)
{
    const struct arena *arena = &guarded->arena;
    const struct ovd_operand *operand = &guarded->execution->problem->operands[index];
    uint64_t bytes = call_operand_bytes(operand);
    int size = ovd_dtype_bytes(operand->dtype);
    struct offset_range part = {guarded->parts[index].first * size,
                                guarded->parts[index].end * size};

    if (guarded_is_output(guarded, index))
        data->now[index] =
            fetch_part(guarded, guarded->actual.operands[index], bytes, part, fetched);
    else if (call_replaced_by(guarded->execution->problem, index) < 0)
        data->now[index] = fetch_input(guarded, guarded->actual.operands[index], bytes,
                                       &arena->aliases[index], fetched);
    data->before[index] =
        fetch_input(guarded, arena->before[index], bytes, &arena->before_aliases[index], fetched);
}

/* The output's flags, with only those set whose rows are to be checked. */
static const uint8_t *fetch_suspects(const struct guarded_memory *guarded, int output,
                                     struct suspicion suspicion, struct fetched *fetched)
{
    int64_t rows = ovd_rows(&guarded->execution->problem->operands[output].layout);
    uint8_t *flags = fetch(guarded, guarded->arena.flags[output], (uint64_t)rows, fetched);

    if (flags)
        suspects_choose(flags, rows, suspicion.flips_too_often);
    return flags;
}

static bool has_elements(const struct guarded_memory *guarded, int output)
{
    return guarded_is_output(guarded, output) &&
           call_operand_bytes(&guarded->execution->problem->operands[output]);
}

/* Runs the op's own check against fp64 on the suspects, on the CPU. */
static int verify_in_fp64(const struct guarded_memory *guarded, const struct suspicion *suspicions)
{
    const struct execution *execution = guarded->execution;
    struct accuracy_part parts[OVD_MAX_OPERANDS + 1] = {0}, *part = parts;
    struct accuracy accuracy = {.hide_values = guarded->source != NULL, .parts = parts};
    struct fetched fetched = {0};
    struct op_data data = {0};

    for (int i = 0; i < execution->op->operand_count; i++) {
        fetch_operand(guarded, i, &data, &fetched);
        if (has_elements(guarded, i))
            *part++ = (struct accuracy_part){&execution->problem->operands[i], guarded->parts[i],
                                             fetch_suspects(guarded, i, suspicions[i], &fetched)};
    }
    call_share_addresses(execution->problem, data.now);
    if (!fetched.short_of_memory)
        execution->op->verify(execution->problem, &data, &accuracy);
    for (int i = 0; i < fetched.count; i++)
        alias_close(&host_primitives, &fetched.copies[i]);
    if (fetched.short_of_memory) {
        *guarded->verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
        return error_set(guarded->err, ERR_LIMIT, "there is no host memory to check the result in");
    }
    return accuracy.failed
               ? guarded_report(guarded, FINDING_WRONG_RESULT, "%s", accuracy.first_wrong)
               : 0;
}

int results_check(const struct guarded_memory *guarded, double *reference_us)
{
    struct suspicion suspicions[OVD_MAX_OPERANDS] = {0};
    bool differs = false;

    if (guarded_run_reference(guarded, false, reference_us))
        return guarded->err->code;
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (has_elements(guarded, i))
            suspicions[i] = compare(guarded, i);
        differs |= suspicions[i].has_far_rows || suspicions[i].flips_too_often;
    }
    return differs ? verify_in_fp64(guarded, suspicions) : 0;
}
