#include "kernels/ops/grouped_gemm/mixed_groups.h"

#include <math.h>
#include <sys/param.h>

#include "base/array.h"
#include "kernels/check/fill_pattern.h"

#define TINY_LIMIT 7
#define LARGE_WEIGHT 6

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
    int64_t used =
        gemm_clamp(seed % 2 ? size : size - MIN(size / 16, GEMM_FEW_UNUSED), 0, INT32_MAX);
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

void gemm_mixed_groups(const struct gemm *gemm, uint64_t seed, int *bounds)
{
    if (gemm->form == GEMM_FORM_MASKED)
        fill_counts(gemm, bounds, seed);
    else
        fill_offs(gemm, gemm_divided_size(gemm), bounds, seed);
}
