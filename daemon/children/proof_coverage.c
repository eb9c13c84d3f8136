#include "daemon/children/proof_coverage.h"

#include <math.h>
#include <sys/param.h>

#include "kernels/contract/layout.h"
#include "kernels/contract/resize.h"

/* JSON readers keep a number of this size exactly. */
#define ARRANGEMENT_BITS 52

enum dimension_kind { UNIT, BROADCAST, DENSE, OVERLAPPING, GAPPED };

/* Proofs store the results, so this must not change. */
static uint64_t mix(uint64_t hash, int64_t value)
{
    hash = (hash + (uint64_t)value + 1) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

static void add_arrangement(struct proof_coverage *own, uint64_t hash)
{
    own->arrangements[own->arrangement_count++] = hash >> (64 - ARRANGEMENT_BITS);
}

/*
 * Adds hashes of how an operand lies in memory, whatever its sizes. The first is of its rank and
 * alignment, the order of its dimensions, and which of them have size 1 or stride 0. Unless it is
 * dense, each dimension has one more, which says whether it has a gap and how that is aligned.
 */
static void add_arrangements(struct proof_coverage *own, const struct ovd_operand *operand)
{
    const struct ovd_layout *layout = &operand->layout;
    uint64_t hash = mix(mix(mix(0, operand->index), operand->align), layout->rank);
    bool is_dense = layout_is_dense(layout) && layout_is_unique(layout);

    for (int dim = 0; dim < layout->rank; dim++)
        hash = mix(hash, layout->stride[dim] ? DENSE : layout->size[dim] > 1 ? BROADCAST : UNIT);
    for (int dim = layout_next_outer(layout, -1); dim >= 0; dim = layout_next_outer(layout, dim))
        hash = mix(hash, dim);
    add_arrangement(own, mix(hash, is_dense));
    for (int dim = layout_next_outer(layout, -1), inner = -1; !is_dense && dim >= 0;
         inner = dim, dim = layout_next_outer(layout, dim)) {
        int64_t gap = layout_gap(layout, inner, dim);
        int64_t bytes = layout->stride[dim] * ovd_dtype_bytes(operand->dtype) | OVD_MAX_ALIGN;

        add_arrangement(own, mix(mix(hash, dim), gap > 0 ? GAPPED + (bytes & -bytes)
                                                 : gap   ? OVERLAPPING
                                                         : DENSE));
    }
}

/* A value that is not finite stands only for itself. It gets a hash, and an empty range. */
static void add_scalar(struct proof_coverage *own, int index, double value)
{
    own->least_scalars[index] = isfinite(value) ? value : INFINITY;
    own->most_scalars[index] = isfinite(value) ? value : -INFINITY;
    if (!isfinite(value))
        add_arrangement(own, mix(mix(0, OVD_MAX_OPERANDS + index), (value > 0) - (value < 0)));
}

static bool is_among(uint64_t arrangement, const uint64_t *arrangements, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (arrangements[i] == arrangement)
            return true;
    }
    return false;
}

static bool is_whole(const Ovd__Coverage *coverage)
{
    return coverage && coverage->n_most_bytes == OVD_MAX_OPERANDS &&
           coverage->n_least_scalars == OVD_MAX_SCALARS &&
           coverage->n_most_scalars == OVD_MAX_SCALARS;
}

void proof_coverage_merge(struct proof_coverage *coverage, const Ovd__Coverage *earlier)
{
    bool is_empty = coverage->arrangement_count == 0;

    if (!is_whole(earlier))
        return;
    for (size_t i = 0; i < earlier->n_arrangements; i++) {
        if (coverage->arrangement_count < PROOF_COVERAGE_MAX_ARRANGEMENTS &&
            !is_among(earlier->arrangements[i], coverage->arrangements,
                      coverage->arrangement_count))
            coverage->arrangements[coverage->arrangement_count++] = earlier->arrangements[i];
    }
    coverage->most_tokens = MAX(coverage->most_tokens, earlier->most_tokens);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++)
        coverage->most_bytes[i] = MAX(coverage->most_bytes[i], earlier->most_bytes[i]);
    for (int i = 0; i < OVD_MAX_SCALARS; i++) {
        coverage->least_scalars[i] =
            fmin(is_empty ? INFINITY : coverage->least_scalars[i], earlier->least_scalars[i]);
        coverage->most_scalars[i] =
            fmax(is_empty ? -INFINITY : coverage->most_scalars[i], earlier->most_scalars[i]);
    }
}

Ovd__Coverage *proof_coverage_message(struct proof_coverage *coverage)
{
    Ovd__Coverage *message = &coverage->message;

    ovd__coverage__init(message);
    message->arrangements = coverage->arrangements;
    message->n_arrangements = coverage->arrangement_count;
    message->most_tokens = coverage->most_tokens;
    message->most_bytes = coverage->most_bytes;
    message->n_most_bytes = OVD_MAX_OPERANDS;
    message->least_scalars = coverage->least_scalars;
    message->most_scalars = coverage->most_scalars;
    message->n_least_scalars = message->n_most_scalars = OVD_MAX_SCALARS;
    return message;
}

/* What one call would cover by itself. */
static void describe(const struct call *call, struct proof_coverage *own)
{
    *own = (struct proof_coverage){.most_tokens = resize_tokens(call)};
    for (int i = 0; i < call->op->operand_count; i++) {
        const struct ovd_operand *operand = &call->problem.operands[i];

        if (operand->dtype)
            add_arrangements(own, operand);
        own->most_bytes[i] = call_operand_bytes(operand);
    }
    for (int i = 0; i < call->op->scalar_count; i++)
        add_scalar(own, i, call->problem.scalars[i].value);
}

void proof_coverage_add(struct proof_coverage *coverage, const struct call *call)
{
    struct proof_coverage own;

    describe(call, &own);
    proof_coverage_merge(coverage, proof_coverage_message(&own));
}

bool proof_coverage_has(const Ovd__Coverage *coverage, const struct call *call)
{
    struct proof_coverage own;

    if (!is_whole(coverage))
        return false;
    describe(call, &own);

    bool has = own.most_tokens <= coverage->most_tokens;
    for (size_t i = 0; i < own.arrangement_count; i++)
        has &= is_among(own.arrangements[i], coverage->arrangements, coverage->n_arrangements);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++)
        has &= own.most_bytes[i] <= coverage->most_bytes[i];
    for (int i = 0; i < OVD_MAX_SCALARS; i++)
        has &= own.least_scalars[i] >= coverage->least_scalars[i] &&
               own.most_scalars[i] <= coverage->most_scalars[i];
    return has;
}
