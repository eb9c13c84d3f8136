/* Inputs for grouped_gemm, with the group sizes that kernels get wrong. */
#include <math.h>

#include "base/array.h"
#include "kernels/grouped_gemm/grouped_gemm.h"
#include "kernels/layout.h"
#include "kernels/random.h"

#define TINY_LIMIT 7
#define LARGE_WEIGHT 6

enum kind { ORDINARY, EMPTY, LARGE, TINY };

/* The seed turns this wheel, so each kind gets to be first and last. */
static enum kind kind_of(uint64_t seed, int64_t group)
{
    static const enum kind WHEEL[] = {ORDINARY, EMPTY, LARGE, TINY, ORDINARY, EMPTY, TINY};

    return WHEEL[(seed + (uint64_t)group) % ARRAY_COUNT(WHEEL)];
}

/* Uniform in [0, 1]. */
static double draw(uint64_t seed, int64_t group)
{
    return fabsf(random_uniform(~seed, (uint64_t)group));
}

static int64_t tiny_size(uint64_t seed, int64_t group)
{
    return kind_of(seed, group) == TINY ? 1 + llround(draw(seed, group) * (TINY_LIMIT - 1)) : 0;
}

/* Its share of what the tiny groups leave. One or two groups must not all come out small. */
static double weight_of(const struct gemm *gemm, uint64_t seed, int64_t group)
{
    enum kind kind = kind_of(seed, group);

    if (kind == LARGE || (gemm->groups <= 2 && group == 0))
        return LARGE_WEIGHT;
    return kind == ORDINARY ? 0.5 + draw(seed, group) : 0;
}

static void fill_counts(const struct gemm *gemm, int *counts, uint64_t seed)
{
    int64_t m = gemm_clamp(gemm->m, 0, INT32_MAX);

    for (int64_t group = 0; group < gemm->groups; group++) {
        int64_t share = llround(weight_of(gemm, seed, group) / 2 * (double)m);
        counts[group] = (int)gemm_clamp(share + tiny_size(seed, group), 0, m);
    }
}

/* An even seed leaves some of `size` past the last offset. Returns that offset. */
static int64_t fill_offs(const struct gemm *gemm, int64_t size, int *offs, uint64_t seed)
{
    int64_t used = gemm_clamp(seed % 2 ? size : size - size / 16, 0, INT32_MAX);
    int64_t rest = used, tiny = 0, end = 0;
    double weights = 0, so_far = 0;

    for (int64_t group = 0; group < gemm->groups; group++) {
        weights += weight_of(gemm, seed, group);
        rest -= tiny_size(seed, group);
    }
    for (int64_t group = 0; group < gemm->groups; group++) {
        so_far += weight_of(gemm, seed, group);
        tiny += tiny_size(seed, group);
        int64_t shared = rest > 0 && so_far > 0 ? llround(so_far / weights * (double)rest) : 0;
        end = gemm_clamp(tiny + shared, 0, used);
        offs[group] = (int)end;
    }
    return end;
}

/* In order of address, which is many times faster for a large column-major tensor. */
static struct ovd_operand by_address(struct ovd_operand operand)
{
    const struct ovd_layout *layout = &operand.layout;
    long long last = layout->rank - 1;

    if (layout->stride[last - 1] && layout->stride[last - 1] < layout->stride[last])
        operand.layout = layout_transposed(layout);
    return operand;
}

void gemm_fill_matrices(const struct ovd_problem *problem, const struct painter *painter,
                        uint64_t seed)
{
    static const int MATRICES[] = {GEMM_A, GEMM_B, GEMM_OUT};

    for (int i = 0; i < 2 + op_updates(&grouped_gemm_op, problem, GEMM_OUT); i++) {
        struct ovd_operand view = by_address(problem->operands[MATRICES[i]]);
        random_fill(painter, &view, seed,
                    (struct random_range){.centre = 0, .radius = 2, .spread = 4, .extreme = 16});
    }
}

/* NaN where no group should read. Not if elements are shared, as it would then be everywhere. */
static void poison(const struct painter *painter, const struct ovd_operand *operand, int64_t group,
                   int64_t first_row, int64_t first_column)
{
    const struct ovd_layout *layout = &operand->layout;
    struct gemm_strides strides = gemm_strides_of(layout);
    struct ovd_operand view = *operand;

    view.layout = (struct ovd_layout){
        2,
        {layout->size[layout->rank - 2] - first_row, ovd_columns(layout) - first_column},
        {strides.row, strides.column}};
    view = by_address(view);
    if (layout_is_unique(layout))
        random_fill_nan(painter, &view, gemm_at(strides, group, first_row, first_column));
}

void gemm_generate(const struct ovd_problem *problem, const struct painter *painter, uint64_t seed)
{
    const struct ovd_operand *a = &problem->operands[GEMM_A], *b = &problem->operands[GEMM_B];
    struct gemm gemm = gemm_of(problem);
    int bounds[GEMM_MAX_GROUPS] = {0};

    gemm_fill_matrices(problem, painter, seed);
    if (gemm.form == GEMM_FORM_BATCHED)
        return;
    if (gemm.form == GEMM_FORM_M) {
        poison(painter, a, 0, fill_offs(&gemm, gemm.m, bounds, seed), 0);
    } else if (gemm.form == GEMM_FORM_N) {
        poison(painter, b, 0, 0, fill_offs(&gemm, gemm.n, bounds, seed));
    } else if (gemm.form == GEMM_FORM_K) {
        int64_t end = fill_offs(&gemm, gemm.k, bounds, seed);
        poison(painter, a, 0, 0, end);
        poison(painter, b, 0, end, 0);
    } else {
        fill_counts(&gemm, bounds, seed);
        for (int64_t group = 0; group < gemm.groups; group++)
            poison(painter, a, group, bounds[group], 0);
    }
    random_store(painter, &problem->operands[gemm_bounds_index(problem)], bounds);
}
