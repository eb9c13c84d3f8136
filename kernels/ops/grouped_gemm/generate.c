/* Inputs for grouped_gemm, with the group sizes that kernels get wrong. */
#include <math.h>
#include <sys/param.h>

#include "base/array.h"
#include "kernels/check/random.h"
#include "kernels/contract/layout.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"

#define TINY_LIMIT 7
#define LARGE_WEIGHT 6

/*
 * The most rows to leave past the last offset, which are filled with NaN. That is several tiles. It
 * is also few enough to fit at the end of a trial's aliased input, where rows do not share memory.
 */
#define MAX_UNUSED 600

enum kind { ORDINARY, EMPTY, LARGE, TINY };

/* The kinds of group form a cycle. The seed rotates it, so that each gets to be first and last. */
static enum kind kind_of(uint64_t seed, int64_t group)
{
    static const enum kind CYCLE[] = {ORDINARY, EMPTY, LARGE, TINY, ORDINARY, EMPTY, TINY};

    return CYCLE[(seed + (uint64_t)group) % ARRAY_COUNT(CYCLE)];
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

/*
 * A group's share of the rows that the tiny groups leave. With only one or two groups, the first is
 * always large.
 */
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

/* An even seed leaves some of `size` past the last offset. */
static void fill_offs(const struct gemm *gemm, int64_t size, int *offs, uint64_t seed)
{
    int64_t used = gemm_clamp(seed % 2 ? size : size - MIN(size / 16, MAX_UNUSED), 0, INT32_MAX);
    int64_t rest = used, tiny = 0;
    double weights = 0, so_far = 0;

    for (int64_t group = 0; group < gemm->groups; group++) {
        weights += weight_of(gemm, seed, group);
        rest -= tiny_size(seed, group);
    }
    for (int64_t group = 0; group < gemm->groups; group++) {
        so_far += weight_of(gemm, seed, group);
        tiny += tiny_size(seed, group);
        int64_t shared = rest > 0 && so_far > 0 ? llround(so_far / weights * (double)rest) : 0;
        offs[group] = (int)gemm_clamp(tiny + shared, 0, used);
    }
}

/* Transposes a column-major operand, as filling in order of address is many times faster. */
static struct ovd_operand by_address(struct ovd_operand operand)
{
    const struct ovd_layout *layout = &operand.layout;
    long long last = layout->rank - 1;

    if (layout->stride[last - 1] && layout->stride[last - 1] < layout->stride[last])
        operand.layout = layout_transposed(layout);
    return operand;
}

void gemm_fill_matrices(const struct ovd_problem *problem, const struct filler *filler,
                        uint64_t seed)
{
    static const int MATRICES[] = {GEMM_A, GEMM_B, GEMM_OUT};

    for (int i = 0; i < 2 + gemm_updates_out(problem); i++) {
        struct ovd_operand view = by_address(problem->operands[MATRICES[i]]);
        /* In e4m3, large rows reach its largest value, and tiny ones its subnormals. */
        float radius = view.dtype == OVD_E4M3 ? 28 : 2;

        random_fill(
            filler, &view, seed,
            (struct random_range){.centre = 0, .radius = radius, .spread = 4, .extreme = 16});
    }
    /* Each scale is drawn separately, from a wide range far from 1, so that a wrong one shows. */
    for (int i = GEMM_SCALE_A; i <= GEMM_SCALE_B; i++)
        random_fill(filler, &problem->operands[i], seed,
                    (struct random_range){.centre = 0.08F, .radius = 0.06F, .spread = 1});
}

/* Puts NaN in a block of an operand, unless its indices share elements, as the NaN would spread. */
static void poison(const struct filler *filler, const struct ovd_operand *operand,
                   struct gemm_strides strides, int64_t group, struct gemm_range rows,
                   struct gemm_range columns)
{
    struct ovd_operand view = *operand;

    view.layout = (struct ovd_layout){
        2, {gemm_length(rows), gemm_length(columns)}, {strides.row, strides.column}};
    view = by_address(view);
    if (operand->dtype && layout_is_unique(&operand->layout))
        random_fill_nan(filler, &view, gemm_at(strides, group, rows.first, columns.first));
}

/* The scale blocks for a range of the depth. The range is whole blocks, or the entire depth. */
static struct gemm_range scales_of(const struct gemm *gemm, struct gemm_range depth)
{
    int64_t partial = gemm->form == GEMM_FORM_K ? 0 : GEMM_SCALE_BLOCK - 1;

    if (gemm->scaling != GEMM_BLOCK_SCALED)
        return (struct gemm_range){0, 1};
    return (struct gemm_range){depth.first / GEMM_SCALE_BLOCK,
                               (depth.end + partial) / GEMM_SCALE_BLOCK};
}

/* Puts NaN in the inputs of a piece that belongs to no group: in a, in b, or in form k in both. */
static void poison_piece(const struct ovd_problem *problem, const struct filler *filler,
                         const struct gemm *gemm, struct gemm_piece piece, bool scales)
{
    const struct ovd_operand *operands = problem->operands;
    struct gemm_range blocks = scales ? scales_of(gemm, piece.depth) : (struct gemm_range){0, 0};

    if (gemm->form != GEMM_FORM_N) {
        poison(filler, &operands[GEMM_A], gemm->a, piece.group, piece.rows, piece.depth);
        poison(filler, &operands[GEMM_SCALE_A], gemm->scale_a, piece.group, piece.rows, blocks);
    }
    if (gemm->form == GEMM_FORM_N || gemm->form == GEMM_FORM_K) {
        poison(filler, &operands[GEMM_B], gemm->b, piece.group, piece.depth, piece.columns);
        poison(filler, &operands[GEMM_SCALE_B], gemm->scale_b, piece.group, blocks, piece.columns);
    }
}

/* Puts NaN where no group should read: padding, what is past the last offset, and their scales. */
static void poison_unread(const struct ovd_problem *problem, const struct filler *filler,
                          const struct gemm *gemm, const int *bounds)
{
    struct gemm_piece rest = {0, {0, gemm->m}, {0, gemm->n}, {0, gemm->k}};
    bool by_depth = gemm->form == GEMM_FORM_K;
    long long cursor = 0;

    for (int64_t group = 0; group < gemm->groups; group++) {
        struct gemm_piece piece = gemm_next_piece(gemm, bounds, group, &cursor);

        if (gemm->form == GEMM_FORM_MASKED)
            piece.rows = (struct gemm_range){piece.rows.end, gemm->m};
        if (gemm->form == GEMM_FORM_MASKED || (by_depth && !gemm_length(piece.depth)))
            poison_piece(problem, filler, gemm, piece, true);
    }
    if (gemm->form == GEMM_FORM_MASKED)
        return;
    (by_depth                    ? &rest.depth
     : gemm->form == GEMM_FORM_M ? &rest.rows
                                 : &rest.columns)
        ->first = cursor;
    /* In form k, every row scale belongs to a group, so none is poisoned. */
    poison_piece(problem, filler, gemm, rest, !by_depth || gemm->scaling == GEMM_BLOCK_SCALED);
}

void gemm_generate(const struct ovd_problem *problem, const struct filler *filler, uint64_t seed)
{
    struct gemm gemm = gemm_of(problem);
    int bounds[GEMM_MAX_GROUPS] = {0};

    gemm_fill_matrices(problem, filler, seed);
    if (gemm.form == GEMM_FORM_BATCHED)
        return;
    if (gemm.form == GEMM_FORM_MASKED)
        fill_counts(&gemm, bounds, seed);
    else
        fill_offs(&gemm, gemm_divided_size(&gemm), bounds, seed);
    gemm.bounds_stride = 1;
    poison_unread(problem, filler, &gemm, bounds);
    random_store(filler, &problem->operands[gemm_bounds_index(problem)], bounds);
}
