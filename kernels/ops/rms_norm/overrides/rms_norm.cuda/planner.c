/* Partitions rows for kernel.cu, and launches it in one pass or two. */
#include "partition.h"

#define BLOCK 256

/* The most packs that a block can hold, and the fastest number for each kind of partition. */
#define MAX_BLOCK_PACKS 4096
#define SINGLE_BLOCK_PACKS 2048
#define CLUSTER_BLOCK_PACKS 1024
#define TWO_PASS_BLOCK_PACKS 2048

/* How much of x to prefetch into L2 while the previous kernel finishes. */
#define PREFETCH_BYTES (8 << 20)

enum { ROWS_X, ROWS_RESIDUAL, ROWS_RESIDUAL_OUT, ROWS_Y };
static const char *const ROW_NAMES[] = {"x", "residual", "residual_out", "y"};

/* A thread takes two packs of a short row, four of a longer one, and then up to eight. */
static int64_t choose_row_threads(int64_t packs, int64_t inputs)
{
    int64_t loaded = packs * inputs;

    return loaded <= 2 * BLOCK   ? divide_up(loaded, 2)
           : loaded <= 4 * BLOCK ? divide_up(loaded, 4)
           : loaded <= 8 * BLOCK ? BLOCK
                                 : 2 * BLOCK;
}

/* The number of rows and their addresses play no part, so neither changes a row's result. */
static struct partition choose_partition(const struct row_tensors *tensors,
                                         const struct ovd_target *target)
{
    const struct ovd_operand *x = tensors->operands[ROWS_X];
    int64_t packs = packs_of(x), inputs = tensors->operands[ROWS_RESIDUAL] ? 2 : 1;
    int64_t staged_bytes = (width_of(tensors->operands[ROWS_Y], x) + inputs - 1) * PACK_BYTES;
    int64_t max_packs = MAX_BLOCK_PACKS, segments = 1;

    while (max_packs * staged_bytes > target->max_shared_bytes - STATIC_SHARED_BYTES &&
           max_packs > BLOCK)
        max_packs /= 2;
    /* A cluster of over 8 blocks leaves SMs idle, so it is a last resort. */
    if (packs * inputs > smaller(max_packs, SINGLE_BLOCK_PACKS))
        segments = larger(smaller(divide_up(packs * inputs, CLUSTER_BLOCK_PACKS), PORTABLE_CLUSTER),
                          divide_up(packs * inputs, max_packs));
    segments = smaller(segments, cluster_limit(target));

    int two_passes = packs > segments * max_packs;
    if (two_passes)
        segments = divide_up(packs * inputs, smaller(max_packs, TWO_PASS_BLOCK_PACKS));

    struct partition partition = partition_row(
        packs, segments, choose_row_threads(divide_up(packs, segments), inputs), BLOCK);
    partition.two_passes = two_passes;
    partition.cluster = !two_passes && partition.segments > 1;
    return partition;
}

/* How many blocks prefetch x. Each fetches two blocks' worth. */
static int64_t prefetch_blocks(const struct ovd_operand *x, const struct partition *partition)
{
    int64_t row_bytes = ovd_columns(&x->layout) * ovd_dtype_bytes(x->dtype);

    return smaller(PREFETCH_BYTES, ovd_rows(&x->layout) * row_bytes) * partition->segments /
           (2 * partition->rows_per_block * row_bytes);
}

static void launch_pass(const struct ovd_problem *problem, const struct ovd_target *target,
                        const struct row_tensors *tensors, const struct partition *partition,
                        enum pass pass, struct ovd_plan *plan)
{
    const struct ovd_operand *x = tensors->operands[ROWS_X], *y = tensors->operands[ROWS_Y];
    int64_t m = ovd_rows(&x->layout);
    struct ovd_launch *launch = launch_early(
        plan, target, "rms_norm", divide_up(m, partition->rows_per_block) * partition->segments,
        partition->row_threads * partition->rows_per_block);

    if (tensors->misaligned || y->dtype != x->dtype)
        launch->shared_bytes =
            (uint32_t)(row_buffer_bytes(partition, width_of(y, x), tensors->misaligned) +
                       row_buffer_bytes(partition, tensors->operands[ROWS_RESIDUAL] != NULL,
                                        tensors->misaligned));
    pass_rows(launch, tensors);
    ovd_pass_tensor(launch, ovd_operand(problem, "weight"));
    ovd_pass_tensor(launch, ovd_operand(problem, "bias"));
    ovd_pass_tensor(launch, ovd_operand(problem, "rstd"));
    ovd_pass_scalar(launch, problem, "eps");
    ovd_pass_scalar(launch, problem, "weight_offset");
    ovd_pass_integer(launch, m);
    ovd_pass_integer(launch, pass == APPLY_PASS ? 0 : prefetch_blocks(x, partition));
    ovd_pass_integer(launch, pass);
    pass_sums(launch, partition, m);
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    if (declines(problem, plan))
        return;

    const struct ovd_operand *weight = ovd_operand(problem, "weight");
    const struct ovd_operand *bias = ovd_operand(problem, "bias");
    struct row_tensors tensors = find_rows(problem, ROW_NAMES);
    struct partition partition = choose_partition(&tensors, target);
    int64_t m = ovd_rows(&tensors.operands[ROWS_X]->layout);

    define_partition(plan, tensors.operands[ROWS_X], &partition, &tensors);
    ovd_define(plan, "OUT_DTYPE", tensors.operands[ROWS_Y]->dtype);
    ovd_define(plan, "WEIGHT", dtype_of(weight));
    ovd_define(plan, "BIAS", dtype_of(bias));
    ovd_define(plan, "MISALIGNED_VECTORS", is_unaligned(weight) || is_unaligned(bias));
    ovd_define(plan, "RESIDUAL", tensors.operands[ROWS_RESIDUAL] != NULL);
    ovd_define(plan, "OFFSET", ovd_scalar(problem, "weight_offset") != 0);
    ovd_define(plan, "ROUND", ovd_scalar(problem, "round_before_weight") != 0);

    plan->workspace_bytes = sums_bytes(&partition, m);
    if (partition.two_passes) {
        launch_pass(problem, target, &tensors, &partition, SUM_PASS, plan);
        launch_totals(plan, target, &partition, m);
    }
    launch_pass(problem, target, &tensors, &partition,
                partition.two_passes ? APPLY_PASS : ONLY_PASS, plan);
}
