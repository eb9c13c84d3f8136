#include "cut.h"

#define BLOCK 256

/* How many packs a block holds at most, and how many it loads at its best in each kind of cut. */
#define MAX_BLOCK_PACKS 4096
#define LONE_BLOCK_PACKS 2048
#define CLUSTER_BLOCK_PACKS 1024
#define TWO_PASS_BLOCK_PACKS 2048

/* How much of x to draw into L2 while the kernel before is ending. */
#define PREFETCH_BYTES (8 << 20)

enum { ROWS_X, ROWS_RESIDUAL, ROWS_RESIDUAL_OUT, ROWS_Y };
static const char *const ROW_NAMES[] = {"x", "residual", "residual_out", "y"};

/* A thread takes two packs of a short row, four of a longer one, and then up to eight. */
static int64_t choose_lanes(int64_t packs, int64_t inputs)
{
    int64_t loaded = packs * inputs;

    return loaded <= 2 * BLOCK   ? divide_up(loaded, 2)
           : loaded <= 4 * BLOCK ? divide_up(loaded, 4)
           : loaded <= 8 * BLOCK ? BLOCK
                                 : 2 * BLOCK;
}

/* The number of rows and where they lie play no part, so that neither changes a row's bits. */
static struct cut choose_cut(const struct row_tensors *tensors, const struct ovd_target *target)
{
    const struct ovd_operand *x = tensors->operands[ROWS_X];
    int64_t packs = packs_of(x), inputs = tensors->operands[ROWS_RESIDUAL] ? 2 : 1;
    int64_t staged_bytes = (width_of(tensors->operands[ROWS_Y], x) + inputs - 1) * PACK_BYTES;
    int64_t most = MAX_BLOCK_PACKS, parts = 1;

    while (most * staged_bytes > target->max_shared_bytes - STATIC_SHARED_BYTES && most > BLOCK)
        most /= 2;
    /* A cluster of over 8 leaves multiprocessors idle, so it is a last resort. */
    if (packs * inputs > smaller(most, LONE_BLOCK_PACKS))
        parts = larger(smaller(divide_up(packs * inputs, CLUSTER_BLOCK_PACKS), PORTABLE_CLUSTER),
                       divide_up(packs * inputs, most));
    parts = smaller(parts, cluster_limit(target));

    int two_passes = packs > parts * most;
    if (two_passes)
        parts = divide_up(packs * inputs, smaller(most, TWO_PASS_BLOCK_PACKS));

    struct cut cut = cut_row(packs, parts, choose_lanes(divide_up(packs, parts), inputs), BLOCK);
    cut.two_passes = two_passes;
    cut.cluster = !two_passes && cut.parts > 1;
    return cut;
}

/* How many blocks prefetch, each for itself and one more. */
static int64_t eager_blocks(const struct ovd_operand *x, const struct cut *cut)
{
    int64_t row_bytes = ovd_columns(&x->layout) * ovd_dtype_bytes(x->dtype);

    return smaller(PREFETCH_BYTES, ovd_rows(&x->layout) * row_bytes) * cut->parts /
           (2 * cut->teams * row_bytes);
}

static void launch_pass(const struct ovd_problem *problem, const struct ovd_target *target,
                        const struct row_tensors *tensors, const struct cut *cut, enum pass pass,
                        struct ovd_plan *plan)
{
    const struct ovd_operand *x = tensors->operands[ROWS_X], *y = tensors->operands[ROWS_Y];
    int64_t m = ovd_rows(&x->layout);
    struct ovd_launch *launch = launch_early(
        plan, target, "rms_norm", divide_up(m, cut->teams) * cut->parts, cut->lanes * cut->teams);

    if (tensors->shifted || y->dtype != x->dtype)
        launch->shared_bytes =
            (uint32_t)(window_bytes(cut, width_of(y, x), tensors->shifted) +
                       window_bytes(cut, tensors->operands[ROWS_RESIDUAL] != NULL,
                                    tensors->shifted));
    pass_rows(launch, tensors);
    ovd_pass_tensor(launch, ovd_operand(problem, "weight"));
    ovd_pass_tensor(launch, ovd_operand(problem, "bias"));
    ovd_pass_tensor(launch, ovd_operand(problem, "rstd"));
    ovd_pass_scalar(launch, problem, "eps");
    ovd_pass_scalar(launch, problem, "weight_offset");
    ovd_pass_integer(launch, m);
    ovd_pass_integer(launch, pass == APPLY_PASS ? 0 : eager_blocks(x, cut));
    ovd_pass_integer(launch, pass);
    pass_sums(launch, cut, m);
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    if (declines(problem, plan))
        return;

    const struct ovd_operand *weight = ovd_operand(problem, "weight");
    const struct ovd_operand *bias = ovd_operand(problem, "bias");
    struct row_tensors tensors = find_rows(problem, ROW_NAMES);
    struct cut cut = choose_cut(&tensors, target);
    int64_t m = ovd_rows(&tensors.operands[ROWS_X]->layout);

    define_cut(plan, tensors.operands[ROWS_X], &cut, &tensors);
    ovd_define(plan, "OUT_DTYPE", tensors.operands[ROWS_Y]->dtype);
    ovd_define(plan, "WEIGHT", dtype_of(weight));
    ovd_define(plan, "BIAS", dtype_of(bias));
    ovd_define(plan, "SHIFTED_VECTORS", is_unaligned(weight) || is_unaligned(bias));
    ovd_define(plan, "RESIDUAL", tensors.operands[ROWS_RESIDUAL] != NULL);
    ovd_define(plan, "OFFSET", ovd_scalar(problem, "weight_offset") != 0);
    ovd_define(plan, "ROUND", ovd_scalar(problem, "round_before_weight") != 0);

    plan->workspace_bytes = sums_bytes(&cut, m);
    if (cut.two_passes) {
        launch_pass(problem, target, &tensors, &cut, SUM_PASS, plan);
        launch_totals(plan, target, &cut, m);
    }
    launch_pass(problem, target, &tensors, &cut, cut.two_passes ? APPLY_PASS : ONLY_PASS, plan);
}
