/* Chooses the pipeline from n, and splits the work along k so that every SM has some. */
#include <ovd_override.h>

#include "tiles.h"

#define MAX_N 128
/* The kernels count rows, k and steps in 32 bits. */
#define MAX_COUNT (1 << 30)

/* More loads in flight than this slow DRAM down. */
#define MAX_STAGES 3
#define MIN_TILE_K 64
#define MIN_BUSY_PERCENT 75
/* With this many tiles for each block, splitting them gains too little to pay for a launch. */
#define TILES_LEFT_WHOLE 8

/* As split.cuh describes. */
struct split {
    int64_t m, n, k;
    int64_t tile_rows, tiles, steps, block_steps;
};

struct pipeline {
    int frags_n, k_slices, tile_k, stages;
};

static int64_t divide_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

/*
 * More k slices give each warp more rows, and so more accumulators. A wide out has room for fewer.
 */
static struct pipeline choose_pipeline(int64_t n, const struct ovd_target *target)
{
    int frags_n = (int)divide_up(n, MMA_N), k_slices = frags_n <= 4 ? 4 : frags_n <= 8 ? 2 : 1;
    int tile_k = k_slices == 4 ? 2 * MIN_TILE_K : MIN_TILE_K;
    int stages = target->max_shared_bytes / STAGE_BYTES(frags_n, tile_k);

    return (struct pipeline){frags_n, k_slices, tile_k, stages < MAX_STAGES ? stages : MAX_STAGES};
}

/*
 * A block's loads pause where its range of steps crosses into another tile. So plain split-K, where
 * none does, is used if it keeps enough SMs busy to saturate DRAM. Otherwise it is stream-K.
 */
static struct split choose_split(int64_t m, int64_t n, int64_t k, int tile_k, int64_t blocks)
{
    struct split split = {m, n, k, .tiles = divide_up(m, MAX_TILE_M),
                          .steps = divide_up(k, tile_k)};
    int64_t splits = split.tiles >= TILES_LEFT_WHOLE * blocks ? 1 : blocks / split.tiles;

    split.tile_rows = divide_up(m, 4 * split.tiles) * 4;
    if (100 * splits * split.tiles >= MIN_BUSY_PERCENT * blocks) {
        split.block_steps = divide_up(split.steps, splits);
        split.steps = divide_up(split.steps, split.block_steps) * split.block_steps;
    } else {
        split.block_steps = divide_up(split.tiles * split.steps, blocks);
    }
    return split;
}

static int64_t partial_floats(const struct split *split)
{
    return PARTIAL_FLOATS(split->tile_rows, divide_up(split->n, MMA_N));
}

static struct ovd_launch *add_launch(const struct ovd_problem *problem,
                                     const struct ovd_target *target, const struct split *split,
                                     const char *kernel, struct ovd_plan *plan)
{
    const struct ovd_operand *out = ovd_operand(problem, "out");
    const struct ovd_operand *sqr_sum = ovd_operand(problem, "sqr_sum");
    struct ovd_launch *launch = ovd_launch(plan, kernel, 1, 1);

    launch->early_start = target->sm >= 90;
    ovd_pass_tensor(launch, out);
    ovd_pass_integer(launch, out->layout.stride[0]);
    ovd_pass_integer(launch, out->layout.stride[1]);
    ovd_pass_tensor(launch, sqr_sum);
    ovd_pass_integer(launch, sqr_sum->layout.stride[0]);
    if (plan->workspace_bytes)
        ovd_pass_workspace(launch, 0);
    else
        ovd_pass_tensor(launch, NULL);
    ovd_pass_integer(launch, split->m);
    ovd_pass_integer(launch, split->n);
    ovd_pass_integer(launch, split->k);
    ovd_pass_integer(launch, split->tile_rows);
    ovd_pass_integer(launch, split->steps);
    ovd_pass_integer(launch, split->block_steps);
    return launch;
}

/* Up to 32 threads share the partial results of four floats, so each needs one round of loads. */
static void shape_reduction(const struct split *split, struct ovd_launch *launch)
{
    int64_t partials = divide_up(split->steps, split->block_steps), ways = 1;

    while (ways < 32 && ways * REDUCE_LOADS < partials)
        ways *= 2;
    launch->block[0] = REDUCE_THREADS;
    launch->grid[0] = (uint32_t)split->tiles;
    launch->grid[1] = (uint32_t)divide_up(partial_floats(split) / 4 * ways, REDUCE_THREADS);
    ovd_pass_integer(launch, ways);
}

static int is_aligned(const struct ovd_operand *matrix)
{
    const long long *stride = matrix->layout.stride;

    return stride[1] == 1 && matrix->align >= 16 &&
           stride[0] * ovd_dtype_bytes(matrix->dtype) % 16 == 0;
}

static const char *why_unsupported(const struct ovd_operand *a, const struct ovd_operand *b,
                                   const struct ovd_target *target)
{
    int64_t m = a->layout.size[0], n = b->layout.size[0], k = a->layout.size[1];

    if (target->sm < 80)
        return "the GPU is older than sm_80";
    if (!m || !n || !k)
        return "a tensor is empty";
    if (n > MAX_N)
        return "n is over 128";
    if (k % 8)
        return "k is not a multiple of 8";
    if (!is_aligned(a) || !is_aligned(b))
        return "a or b has no dense rows that start on 16-byte boundaries";
    if ((m | k) >= MAX_COUNT || divide_up(m, MAX_TILE_M) * divide_up(k, MIN_TILE_K) >= MAX_COUNT)
        return "m or k reaches 2^30, or their product about 2^43";
    return NULL;
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_operand *a = ovd_operand(problem, "a"), *b = ovd_operand(problem, "b");
    const char *why = why_unsupported(a, b, target);

    if (why) {
        ovd_decline(plan, "%s", why);
        return;
    }

    struct pipeline pipeline = choose_pipeline(b->layout.size[0], target);
    struct split split = choose_split(a->layout.size[0], b->layout.size[0], a->layout.size[1],
                                      pipeline.tile_k, target->multiprocessors);
    int64_t blocks = divide_up(split.tiles * split.steps, split.block_steps);

    ovd_define(plan, "FRAGS_N", pipeline.frags_n);
    ovd_define(plan, "STAGES", pipeline.stages);
    ovd_define(plan, "K_SLICES", pipeline.k_slices);
    ovd_define(plan, "TILE_K", pipeline.tile_k);
    if (split.block_steps % split.steps)
        plan->workspace_bytes = 2 * blocks * partial_floats(&split) * 4;

    struct ovd_launch *launch = add_launch(problem, target, &split, "prenorm_gemm", plan);
    launch->grid[0] = (uint32_t)blocks;
    launch->block[0] = THREADS;
    launch->shared_bytes =
        (uint32_t)(pipeline.stages * STAGE_BYTES(pipeline.frags_n, pipeline.tile_k));
    ovd_pass_tensor(launch, a);
    ovd_pass_integer(launch, a->layout.stride[0]);
    ovd_pass_tensor(launch, b);
    ovd_pass_integer(launch, b->layout.stride[0]);
    if (plan->workspace_bytes)
        shape_reduction(&split, add_launch(problem, target, &split, "reduce_partials", plan));
}
