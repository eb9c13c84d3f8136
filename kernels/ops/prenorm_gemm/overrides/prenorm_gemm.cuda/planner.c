#include <ovd_override.h>

#include "tiles.h"

#define MAX_N 128
/* The kernels count rows, terms and steps in 32 bits. */
#define MAX_COUNT (1 << 30)

/* More loads in flight than these make the memory slower. */
#define MOST_STAGES 3
#define LEAST_STEP 64
#define LEAST_BUSY_PERCENT 75
/* With this many tiles to a block, cutting them would even out too little to pay for a launch. */
#define TILES_LEFT_WHOLE 8

/* As split.cuh describes. */
struct split {
    int64_t m, n, k;
    int64_t tile_rows, tiles, steps, share;
};

struct pipeline {
    int spans, crews, step, stages;
};

static int64_t divide_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

/* More crews give each warp more rows, and so more sums to hold. */
static struct pipeline choose_pipeline(int64_t n, const struct ovd_target *target)
{
    int spans = (int)divide_up(n, SPAN_COLUMNS), crews = spans <= 4 ? 4 : spans <= 8 ? 2 : 1;
    int step = crews == 4 ? 2 * LEAST_STEP : LEAST_STEP;
    int stages = target->max_shared_bytes / STAGE_BYTES(spans, step);

    return (struct pipeline){spans, crews, step, stages < MOST_STAGES ? stages : MOST_STAGES};
}

/*
 * A block's loads pause where its share enters another tile. So tiles are cut into whole shares if
 * that uses most of the multiprocessors, which is enough to keep the memory busy.
 */
static struct split choose_split(int64_t m, int64_t n, int64_t k, int step, int64_t blocks)
{
    struct split split = {m, n, k, .tiles = divide_up(m, MOST_ROWS), .steps = divide_up(k, step)};
    int64_t cuts = split.tiles >= TILES_LEFT_WHOLE * blocks ? 1 : blocks / split.tiles;

    split.tile_rows = divide_up(m, 4 * split.tiles) * 4;
    if (100 * cuts * split.tiles >= LEAST_BUSY_PERCENT * blocks) {
        split.share = divide_up(split.steps, cuts);
        split.steps = divide_up(split.steps, split.share) * split.share;
    } else {
        split.share = divide_up(split.tiles * split.steps, blocks);
    }
    return split;
}

static int64_t part_floats(const struct split *split)
{
    return PART_FLOATS(split->tile_rows, divide_up(split->n, SPAN_COLUMNS));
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
    ovd_pass_integer(launch, split->share);
    return launch;
}

/* Up to a warp's threads share the parts of four floats, so that each needs one round of loads. */
static void shape_adders(const struct split *split, struct ovd_launch *launch)
{
    int64_t parts = divide_up(split->steps, split->share), ways = 1;

    while (ways < 32 && ways * ADDER_LOADS < parts)
        ways *= 2;
    launch->block[0] = ADDER_THREADS;
    launch->grid[0] = (uint32_t)split->tiles;
    launch->grid[1] = (uint32_t)divide_up(part_floats(split) / 4 * ways, ADDER_THREADS);
    ovd_pass_integer(launch, ways);
}

static int is_aligned(const struct ovd_operand *matrix)
{
    const long long *stride = matrix->layout.stride;

    return stride[1] == 1 && matrix->align >= 16 &&
           stride[0] * ovd_dtype_bytes(matrix->dtype) % 16 == 0;
}

static const char *objection(const struct ovd_operand *a, const struct ovd_operand *b,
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
    if ((m | k) >= MAX_COUNT || divide_up(m, MOST_ROWS) * divide_up(k, LEAST_STEP) >= MAX_COUNT)
        return "m or k reaches 2^30, or their product about 2^43";
    return NULL;
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_operand *a = ovd_operand(problem, "a"), *b = ovd_operand(problem, "b");
    const char *why = objection(a, b, target);

    if (why) {
        ovd_decline(plan, "%s", why);
        return;
    }

    struct pipeline pipeline = choose_pipeline(b->layout.size[0], target);
    struct split split = choose_split(a->layout.size[0], b->layout.size[0], a->layout.size[1],
                                      pipeline.step, target->multiprocessors);
    int64_t blocks = divide_up(split.tiles * split.steps, split.share);

    ovd_define(plan, "SPANS", pipeline.spans);
    ovd_define(plan, "STAGES", pipeline.stages);
    ovd_define(plan, "CREWS", pipeline.crews);
    ovd_define(plan, "STEP", pipeline.step);
    if (split.share % split.steps)
        plan->workspace_bytes = 2 * blocks * part_floats(&split) * 4;

    struct ovd_launch *launch = add_launch(problem, target, &split, "prenorm_gemm", plan);
    launch->grid[0] = (uint32_t)blocks;
    launch->block[0] = THREADS;
    launch->shared_bytes = (uint32_t)(pipeline.stages * STAGE_BYTES(pipeline.spans, pipeline.step));
    ovd_pass_tensor(launch, a);
    ovd_pass_integer(launch, a->layout.stride[0]);
    ovd_pass_tensor(launch, b);
    ovd_pass_integer(launch, b->layout.stride[0]);
    if (plan->workspace_bytes)
        shape_adders(&split, add_launch(problem, target, &split, "add_parts", plan));
}
