/* Chooses the tile size, the warps and the pipeline's depth. */
#include "product.h"
#include "tiles.h"

/* The kernel counts rows and tiles in 32 bits. */
#define MAX_SIZE INT32_MAX
#define MAX_TILES (1 << 30)

/*
 * Tiles differ in cost, so this many waves of blocks are launched, and the GPU's scheduler evens
 * them out. Far more would waste time on blocks that find no tile.
 */
#define WAVES 12

struct tiling {
    int m, n, warps_m, warps_n, stages, resident;
};

static int64_t span_of(struct matrix matrix)
{
    const struct ovd_layout *layout = &matrix.operand->layout;
    int64_t span = 1;

    for (int i = 0; i < layout->rank; i++)
        span += (layout->size[i] - 1) * layout->stride[i];
    return span;
}

static int shared_bytes(struct tiling tiling)
{
    return tiling.stages * (tiling.m + tiling.n) * TILE_K * 2;
}

/* An upper bound on the tiles, whatever the groups' sizes. */
static int64_t max_tiles(const struct product *p, struct tiling tiling)
{
    return max_m_tiles(p, tiling.m) * divide_up(p->n, tiling.n);
}

/* The number of tiles if the rows are spread evenly over the groups. */
static int64_t likely_tiles(const struct product *p, struct tiling tiling)
{
    int64_t m_tiles = divide_up(p->m, tiling.m), busy = p->groups < p->m ? p->groups : p->m;

    if (p->grouping != GROUPED_M)
        return max_tiles(p, tiling);
    return (m_tiles > busy ? m_tiles : busy) * divide_up(p->n, tiling.n);
}

/*
 * One GPU uses only three tilings for a dtype, so few variants are compiled as token counts vary.
 */
static struct tiling choose_tiling(const struct product *p, int aligned,
                                   const struct ovd_target *target)
{
    static const struct tiling UNALIGNED = {64, 128, 2, 2, 2, 2}, SMALL = {64, 128, 2, 2, 3, 3};
    /* The first that fits in shared memory is used. The last fits every GPU. */
    static const struct tiling LARGE[] = {
        {128, 256, 2, 4, 4, 1}, {128, 256, 2, 4, 3, 1}, {128, 128, 2, 4, 3, 1}};
    /* These leave registers for scales, and for a second set of accumulators. */
    static const struct tiling SCALED_SMALL = {64, 128, 2, 2, 3, 2},
                               SCALED_LARGE = {128, 128, 2, 4, 3, 1};
    int i = 0;

    if (!aligned)
        return UNALIGNED;
    if (p->scaling != UNSCALED)
        return likely_tiles(p, SCALED_LARGE) < target->multiprocessors ? SCALED_SMALL
                                                                       : SCALED_LARGE;
    while (i < 2 && shared_bytes(LARGE[i]) > target->max_shared_bytes)
        i++;
    return likely_tiles(p, LARGE[i]) < target->multiprocessors ? SMALL : LARGE[i];
}

static void add_launch(const struct product *p, struct tiling tiling,
                       const struct ovd_target *target, struct ovd_plan *plan)
{
    int64_t blocks = (int64_t)target->multiprocessors * tiling.resident * WAVES;
    int64_t tiles = max_tiles(p, tiling);
    struct ovd_launch *launch =
        ovd_launch(plan, "grouped_gemm", (uint32_t)(tiles < blocks ? tiles : blocks),
                   (uint32_t)(32 * tiling.warps_m * tiling.warps_n));

    launch->shared_bytes = (uint32_t)shared_bytes(tiling);
    pass_matrix(launch, p->a);
    pass_matrix(launch, p->b);
    pass_matrix(launch, p->out);
    pass_groups(launch, p);
    ovd_pass_integer(launch, span_of(p->a));
    ovd_pass_integer(launch, span_of(p->b));
    pass_matrix(launch, p->scale_a);
    pass_matrix(launch, p->scale_b);
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    struct product p = product_of(problem);
    int dtype = p.a.operand->dtype;
    int aligned = is_aligned(p.a, p.m, p.k) && is_aligned(p.b, p.n, p.k);
    struct tiling tiling = choose_tiling(&p, aligned, target);

    if (dtype != OVD_BF16 && dtype != OVD_F16 && dtype != OVD_E4M3)
        ovd_decline(plan, "a and b are not bf16, f16 or e4m3");
    else if (max_tiles(&p, tiling) == 0 || p.m == 0)
        ovd_decline(plan, "out is empty");
    else if (p.m > MAX_SIZE || p.n > MAX_SIZE || p.k > MAX_SIZE)
        ovd_decline(plan, "m, n or k is 2^31 or more");
    else if (max_tiles(&p, tiling) > MAX_TILES)
        ovd_decline(plan, "there could be over 2^30 tiles");
    if (*plan->declined)
        return;

    define_product(plan, problem, &p);
    ovd_define(plan, "ALIGNED", aligned);
    ovd_define(plan, "PARTIAL_CHUNK", aligned && (span_of(p.a) | span_of(p.b)) % CHUNK);
    ovd_define(plan, "TILE_M", tiling.m);
    ovd_define(plan, "TILE_N", tiling.n);
    ovd_define(plan, "WARPS_M", tiling.warps_m);
    ovd_define(plan, "WARPS_N", tiling.warps_n);
    ovd_define(plan, "STAGES", tiling.stages);
    ovd_define(plan, "RESIDENT", tiling.resident);
    add_launch(&p, tiling, target, plan);
}
