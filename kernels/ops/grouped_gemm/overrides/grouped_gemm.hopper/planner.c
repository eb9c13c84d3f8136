/* Chooses the tile height and the cluster size, and describes the operands as tensor maps. */
#include "product.h"
#include "tiles.h"

/* The kernel counts rows and tiles in 32 bits, and a stride must be under WRAP_BYTES. */
#define MAX_SIZE (1 << 30)
#define MAX_TILES (1 << 30)
#define MAX_STRIDE (INT64_C(1) << 36)

/* The work counter needs a launch to clear it, which pays once each SM has about 50 us of work. */
#define LARGE_MULTIPLY_ADDS 1.5e8

struct tiling {
    int cluster, max_rows;
    int64_t clusters; /* how many are resident at once */
};

/*
 * If the groups do not divide out's rows, transposes the product where that makes them contiguous.
 * A batched, block-scaled product cannot be: b's columns share scales, and a's rows do not.
 */
static struct product oriented(struct product p)
{
    int may_transpose =
        p.grouping == GROUPED_K || (p.grouping == BATCHED && p.scaling != BLOCK_SCALED);

    return may_transpose && !is_k_major(p.out, p.m, p.n) ? transposed_product(p) : p;
}

/* TMA writes rows in whole units of 16 bytes, and cannot skip a box's first rows. */
static int can_tma_store(const struct product *p)
{
    return is_k_major(p->out, p->m, p->n) && is_aligned(p->out, p->m, p->n) &&
           p->n * ovd_dtype_bytes(p->out.operand->dtype) % 16 == 0 &&
           (p->grouping != GROUPED_M || is_k_major(p->a, p->m, p->k));
}

static int64_t n_tiles(const struct product *p, struct tiling tiling)
{
    return divide_up(p->n, (int64_t)tiling.cluster * TILE_N);
}

/* An upper bound on the tiles, whatever the groups' sizes. A cluster's tiles count as one. */
static int64_t max_tiles(const struct product *p, struct tiling tiling)
{
    return max_m_tiles(p, tiling.max_rows) * n_tiles(p, tiling);
}

/*
 * Half-height tiles are more numerous and allow more stages. That pays if all are resident at once,
 * or if groups are too small to fill them. The planner knows only a group's mean size.
 */
static struct tiling choose_tiling(const struct product *p, const struct ovd_target *target)
{
    int cluster = p->n > TILE_N && target->multiprocessors > 1 ? 2 : 1;
    struct tiling tiling = {cluster, MAX_TILE_M / 2, target->multiprocessors / cluster};
    int64_t rows = p->grouping == GROUPED_M ? divide_up(p->m, p->groups) : p->m;
    int64_t tiles = p->groups * divide_up(rows, tiling.max_rows) * n_tiles(p, tiling);

    if (tiles > tiling.clusters && rows > tiling.max_rows / 2)
        tiling.max_rows = MAX_TILE_M;
    return tiling;
}

static int is_large(const struct product *p, const struct ovd_target *target)
{
    int64_t products = p->grouping == GROUPED_M || p->grouping == GROUPED_K ? 1 : p->groups;

    return (double)(products * p->m) * (double)(p->n * p->k) >=
           LARGE_MULTIPLY_ADDS * target->multiprocessors;
}

/* tma.cuh explains the five dimensions. */
static void pass_map(struct ovd_launch *launch, struct matrix matrix, int64_t width, int64_t k,
                     int64_t box_lines)
{
    const struct ovd_operand *operand = matrix.operand;
    int k_major = is_k_major(matrix, width, k), bytes = ovd_dtype_bytes(operand->dtype);
    int64_t line = k_major ? matrix.mn_stride : matrix.k_stride;
    struct ovd_tensor_map map = {
        .operand = operand->index,
        .rank = 5,
        .swizzle_bytes = LINE_BYTES,
        .l2_promotion_bytes = LINE_BYTES,
        .size = {k_major ? k : width, CLIP_LINES, (k_major ? width : k) + 1,
                 operand->layout.rank == 3 ? operand->layout.size[0] : 1, CLIP_LINES + 1},
        .stride = {1, line, line, matrix.group, WRAP_BYTES / bytes - line},
        .box = {LINE_BYTES / bytes, box_lines, 1, 1, 1},
    };

    ovd_pass_tensor_map(launch, &map);
}

/* work_counter.cuh explains the counter. */
static void add_counter(struct ovd_plan *plan)
{
    struct ovd_launch *launch = ovd_launch(plan, "clear_counter", 1, 1);

    plan->workspace_bytes = sizeof(uint32_t);
    launch->early_start = 1;
    ovd_pass_workspace(launch, 0);
}

static void add_product(const struct product *p, struct tiling tiling, struct ovd_plan *plan)
{
    int fp8 = p->scaling != UNSCALED;
    int epi_tile_m = fp8 ? SUBTILE_LINES : LINE_BYTES / ovd_dtype_bytes(p->out.operand->dtype);
    int64_t tiles = max_tiles(p, tiling);
    int64_t blocks = (tiles < tiling.clusters ? tiles : tiling.clusters) * tiling.cluster;
    struct ovd_launch *launch = ovd_launch(plan, "grouped_gemm", (uint32_t)blocks, THREADS);

    launch->shared_bytes = SHARED_BYTES;
    launch->early_start = 1;
    pass_map(launch, p->a, p->m, p->k, A_BOX_LINES(is_k_major(p->a, p->m, p->k)));
    pass_map(launch, p->b, p->n, p->k, B_BOX_LINES(fp8));
    if (can_tma_store(p))
        pass_map(launch, p->out, p->m, p->n, epi_tile_m);
    else
        pass_matrix(launch, p->out);
    if (fp8) {
        pass_matrix(launch, p->scale_a);
        pass_matrix(launch, p->scale_b);
    }
    pass_groups(launch, p);
    ovd_pass_integer(launch, tiling.max_rows);
    if (plan->workspace_bytes)
        ovd_pass_workspace(launch, 0);
    else
        ovd_pass_tensor(launch, NULL);
}

static int is_too_large(const struct product *p)
{
    const struct matrix matrices[] = {p->a, p->b, p->out};

    for (int i = 0; i < 3; i++) {
        if ((matrices[i].group | matrices[i].mn_stride | matrices[i].k_stride) >= MAX_STRIDE)
            return 1;
    }
    return (p->m | p->n | p->k) >= MAX_SIZE;
}

static const char *why_unsupported(const struct product *p, const struct ovd_target *target)
{
    int dtype = p->a.operand->dtype;
    int a_k_major = is_k_major(p->a, p->m, p->k), b_k_major = is_k_major(p->b, p->n, p->k);

    if (target->sm != 90)
        return "the GPU is not sm_90";
    if (dtype == OVD_F32)
        return "a and b are not bf16, f16 or e4m3";
    if (!p->groups || !p->m || !p->n || !p->k)
        return "a tensor is empty";
    if (!is_aligned(p->a, p->m, p->k) || !is_aligned(p->b, p->n, p->k))
        return "a or b has no dense rows or columns that start on 16-byte boundaries";
    if (dtype == OVD_E4M3 && !(a_k_major && b_k_major))
        return "e4m3 needs a row-major and b column-major";
    if (dtype != OVD_E4M3 && p->grouping == GROUPED_K && (a_k_major || b_k_major))
        return "form k needs a column-major and b row-major";
    if (is_too_large(p))
        return "a size reaches 2^30, or a stride 2^36";
    return NULL;
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    struct product p = oriented(product_of(problem));
    const char *why = why_unsupported(&p, target);

    if (why) {
        ovd_decline(plan, "%s", why);
        return;
    }

    struct tiling tiling = choose_tiling(&p, target);
    if (max_tiles(&p, tiling) > MAX_TILES) {
        ovd_decline(plan, "there are over 2^30 tiles");
        return;
    }
    define_product(plan, problem, &p);
    ovd_define(plan, "TMA_STORE", can_tma_store(&p));
    ovd_define(plan, "CLUSTER", tiling.cluster);
    if (is_large(&p, target) && max_tiles(&p, tiling) > tiling.clusters)
        add_counter(plan);
    add_product(&p, tiling, plan);
}
