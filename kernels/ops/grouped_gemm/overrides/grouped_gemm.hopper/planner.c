#include "product.h"
#include "tiles.h"

/* The kernel counts rows and tiles in 32 bits, and a stride must be under WRAP_BYTES. */
#define MAX_SIZE (1 << 30)
#define MAX_TILES (1 << 30)
#define MAX_STRIDE (INT64_C(1) << 36)

/* Drawing tiles costs a launch, which pays once a multiprocessor has about 50 us of work. */
#define LARGE_MULTIPLY_ADDS 1.5e8

struct tiling {
    int cluster, most_rows;
    int64_t clusters; /* that the GPU runs at one time */
};

/*
 * Where no group divides out, it may as well be turned so that its rows are the dense ones. Not if
 * b's columns share their scales, which a's rows do not.
 */
static struct product oriented(struct product p)
{
    int may_turn = p.division == BY_DEPTH || (p.division == BY_BATCH && p.scaling != BLOCK_SCALED);

    return may_turn && !is_deep(p.out, p.m, p.n) ? turned(p) : p;
}

/* TMA writes a row to the end of its last 16 bytes, and cannot leave out a panel's first rows. */
static int is_out_mapped(const struct product *p)
{
    return is_deep(p->out, p->m, p->n) && is_aligned(p->out, p->m, p->n) &&
           p->n * ovd_dtype_bytes(p->out.operand->dtype) % 16 == 0 &&
           (p->division != BY_ROWS || is_deep(p->a, p->m, p->k));
}

static int64_t spans(const struct product *p, struct tiling tiling)
{
    return divide_up(p->n, (int64_t)tiling.cluster * TILE_COLUMNS);
}

/* A cluster's tiles count as one. No fewer than there are, whatever the groups' sizes. */
static int64_t most_tiles(const struct product *p, struct tiling tiling)
{
    return most_strips(p, tiling.most_rows) * spans(p, tiling);
}

/*
 * Half the height makes more tiles and a longer ring. That pays if the GPU has room for them all,
 * or if few groups would fill them. Only the mean size of a group is known here.
 */
static struct tiling choose_tiling(const struct product *p, const struct ovd_target *target)
{
    int cluster = p->n > TILE_COLUMNS && target->multiprocessors > 1 ? 2 : 1;
    struct tiling tiling = {cluster, MOST_ROWS / 2, target->multiprocessors / cluster};
    int64_t rows = p->division == BY_ROWS ? divide_up(p->m, p->groups) : p->m;
    int64_t tiles = p->groups * divide_up(rows, tiling.most_rows) * spans(p, tiling);

    if (tiles > tiling.clusters && rows > tiling.most_rows / 2)
        tiling.most_rows = MOST_ROWS;
    return tiling;
}

static int is_large(const struct product *p, const struct ovd_target *target)
{
    int64_t products = p->division == BY_ROWS || p->division == BY_DEPTH ? 1 : p->groups;

    return (double)(products * p->m) * (double)(p->n * p->k) >=
           LARGE_MULTIPLY_ADDS * target->multiprocessors;
}

/* As panel.cuh describes. */
static void pass_map(struct ovd_launch *launch, struct matrix matrix, int64_t width, int64_t depth,
                     int64_t box_lines)
{
    const struct ovd_operand *operand = matrix.operand;
    int deep = is_deep(matrix, width, depth), bytes = ovd_dtype_bytes(operand->dtype);
    int64_t line = deep ? matrix.wide : matrix.deep;
    struct ovd_tensor_map map = {
        .operand = operand->index,
        .rank = 5,
        .swizzle_bytes = LINE_BYTES,
        .l2_promotion_bytes = LINE_BYTES,
        .size = {deep ? depth : width, FENCE_LINES, (deep ? width : depth) + 1,
                 operand->layout.rank == 3 ? operand->layout.size[0] : 1, FENCE_LINES + 1},
        .stride = {1, line, line, matrix.group, WRAP_BYTES / bytes - line},
        .box = {LINE_BYTES / bytes, box_lines, 1, 1, 1},
    };

    ovd_pass_tensor_map(launch, &map);
}

/* See tickets.cuh. */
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
    int slab_rows = fp8 ? PANEL_LINES : LINE_BYTES / ovd_dtype_bytes(p->out.operand->dtype);
    int64_t tiles = most_tiles(p, tiling);
    int64_t blocks = (tiles < tiling.clusters ? tiles : tiling.clusters) * tiling.cluster;
    struct ovd_launch *launch = ovd_launch(plan, "grouped_gemm", (uint32_t)blocks, THREADS);

    launch->shared_bytes = SHARED_BYTES;
    launch->early_start = 1;
    pass_map(launch, p->a, p->m, p->k, A_BOX_LINES(is_deep(p->a, p->m, p->k)));
    pass_map(launch, p->b, p->n, p->k, B_BOX_LINES(fp8));
    if (is_out_mapped(p))
        pass_map(launch, p->out, p->m, p->n, slab_rows);
    else
        pass_matrix(launch, p->out);
    if (fp8) {
        pass_matrix(launch, p->scale_a);
        pass_matrix(launch, p->scale_b);
    }
    pass_groups(launch, p);
    ovd_pass_integer(launch, tiling.most_rows);
    if (plan->workspace_bytes)
        ovd_pass_workspace(launch, 0);
    else
        ovd_pass_tensor(launch, NULL);
}

static int is_too_large(const struct product *p)
{
    const struct matrix matrices[] = {p->a, p->b, p->out};

    for (int i = 0; i < 3; i++) {
        if ((matrices[i].group | matrices[i].wide | matrices[i].deep) >= MAX_STRIDE)
            return 1;
    }
    return (p->m | p->n | p->k) >= MAX_SIZE;
}

static const char *objection(const struct product *p, const struct ovd_target *target)
{
    int dtype = p->a.operand->dtype;
    int a_deep = is_deep(p->a, p->m, p->k), b_deep = is_deep(p->b, p->n, p->k);

    if (target->sm != 90)
        return "the GPU is not sm_90";
    if (dtype == OVD_F32)
        return "a and b are not bf16, f16 or e4m3";
    if (!p->groups || !p->m || !p->n || !p->k)
        return "a tensor is empty";
    if (!is_aligned(p->a, p->m, p->k) || !is_aligned(p->b, p->n, p->k))
        return "a or b has no dense rows or columns that start on 16-byte boundaries";
    if (dtype == OVD_E4M3 && !(a_deep && b_deep))
        return "e4m3 needs a row-major and b column-major";
    if (dtype != OVD_E4M3 && p->division == BY_DEPTH && (a_deep || b_deep))
        return "form k needs a column-major and b row-major";
    if (is_too_large(p))
        return "a size reaches 2^30, or a stride 2^36";
    return NULL;
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    struct product p = oriented(product_of(problem));
    const char *why = objection(&p, target);

    if (why) {
        ovd_decline(plan, "%s", why);
        return;
    }

    struct tiling tiling = choose_tiling(&p, target);
    if (most_tiles(&p, tiling) > MAX_TILES) {
        ovd_decline(plan, "there are over 2^30 tiles");
        return;
    }
    define_product(plan, problem, &p);
    ovd_define(plan, "OUT_MAPPED", is_out_mapped(&p));
    ovd_define(plan, "CLUSTER", tiling.cluster);
    if (is_large(&p, target) && most_tiles(&p, tiling) > tiling.clusters)
        add_counter(plan);
    add_product(&p, tiling, plan);
}
