#include <ovd_override.h>

#define PACK_BYTES 16
#define MAX_ROW_PACKS (16 * BLOCK)
#define WARP 32
#define BLOCK 256
#define SHORT_HELD 8

/* How much of x to draw into L2 while the kernel before is ending. */
#define PREFETCH_BYTES (8 << 20)

static int64_t divide_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

/* The dimensions in front of the row, merged as far as they go. */
static struct ovd_layout rows_of(const struct ovd_operand *operand)
{
    return ovd_collapse(&operand->layout, operand->layout.rank - 1);
}

/* Why an operand cannot be read in packs, or NULL. `depth` is how many strides its rows may have.
 */
static const char *obstacle(const struct ovd_operand *operand, int depth)
{
    struct ovd_layout rows = rows_of(operand);

    if (operand->layout.stride[operand->layout.rank - 1] != 1)
        return "has gaps within a row";
    if (rows.rank > depth)
        return "has rows that are spaced too unevenly";
    if (operand->align < PACK_BYTES ||
        (rows.stride[0] | rows.stride[1]) * ovd_dtype_bytes(operand->dtype) % PACK_BYTES)
        return "has rows that do not start on 16-byte boundaries";
    return NULL;
}

static int is_contiguous(const struct ovd_operand *operand)
{
    struct ovd_layout flat = ovd_collapse(&operand->layout, operand->layout.rank);

    return flat.rank <= 1 && flat.stride[0] == flat.rank;
}

/* Whether the rows are not whole packs, but one warp can take them an element at a time. */
static int is_short(const struct ovd_problem *problem)
{
    const struct ovd_operand *x = ovd_operand(problem, "x"),
                             *weight = ovd_operand(problem, "weight");
    int64_t n = ovd_columns(&x->layout);

    return n * ovd_dtype_bytes(x->dtype) % PACK_BYTES && n < WARP * SHORT_HELD &&
           is_contiguous(x) && is_contiguous(ovd_operand(problem, "y")) &&
           (!weight || is_contiguous(weight));
}

static int declines(const struct ovd_problem *problem, struct ovd_plan *plan)
{
    static const char *const NAMES[] = {"x", "y", "weight"};
    const struct ovd_operand *x = ovd_operand(problem, "x"), *rstd = ovd_operand(problem, "rstd");
    long long row_bytes = ovd_columns(&x->layout) * ovd_dtype_bytes(x->dtype);

    if (ovd_rows(&x->layout) == 0 || row_bytes == 0)
        ovd_decline(plan, "the tensors are empty");
    else if (ovd_rows(&x->layout) > INT32_MAX)
        ovd_decline(plan, "there are 2^31 rows or more");
    else if (rstd && !is_contiguous(rstd))
        ovd_decline(plan, "rstd is not contiguous");
    else if (is_short(problem))
        return 0;
    else if (row_bytes % PACK_BYTES)
        ovd_decline(plan, "a row of %lld bytes is not a multiple of 16", row_bytes);
    else if (row_bytes > MAX_ROW_PACKS * PACK_BYTES)
        ovd_decline(plan, "a row of %lld bytes is more than the 64 KiB that a block holds",
                    row_bytes);
    for (int i = 0; i < 3 && !*plan->declined; i++) {
        const struct ovd_operand *operand = ovd_operand(problem, NAMES[i]);
        const char *why = operand ? obstacle(operand, operand == x ? 2 : 1) : NULL;
        if (why)
            ovd_decline(plan, "%s %s", NAMES[i], why);
    }
    return *plan->declined;
}

/*
 * The threads that share a row: a power of two within a warp, or whole warps. Each takes two packs
 * of a short row, four of a longer one, and up to eight once the team is as large as pays.
 */
static int64_t choose_lanes(int64_t packs)
{
    int64_t wanted = packs <= 2 * BLOCK   ? divide_up(packs, 2)
                     : packs <= 4 * BLOCK ? divide_up(packs, 4)
                     : packs <= 8 * BLOCK ? BLOCK
                                          : 2 * BLOCK;
    int64_t lanes = 1;

    while (lanes < wanted && lanes < WARP)
        lanes *= 2;
    return divide_up(wanted, lanes) * lanes;
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    if (declines(problem, plan))
        return;

    const struct ovd_operand *x = ovd_operand(problem, "x"), *y = ovd_operand(problem, "y");
    const struct ovd_operand *weight = ovd_operand(problem, "weight");
    struct ovd_layout x_rows = rows_of(x), y_rows = rows_of(y);
    int64_t m = ovd_rows(&x->layout), n = ovd_columns(&x->layout);
    int64_t pack_values = PACK_BYTES / ovd_dtype_bytes(x->dtype);
    int short_rows = is_short(problem);
    int64_t lanes = choose_lanes(short_rows ? divide_up(2 * n, SHORT_HELD) : n / pack_values);
    int64_t teams = lanes < BLOCK ? BLOCK / lanes : 1;
    int64_t prefetch_rows = PREFETCH_BYTES / (n * ovd_dtype_bytes(x->dtype));
    int inner = x_rows.rank == 2;

    ovd_define(plan, "N", n);
    ovd_define(plan, "DTYPE", x->dtype);
    ovd_define(plan, "WEIGHT", weight ? weight->dtype : 0);
    ovd_define(plan, "OUT_DTYPE", y->dtype);
    ovd_define(plan, "OFFSET", ovd_scalar(problem, "weight_offset") != 0);
    ovd_define(plan, "ROUND", ovd_scalar(problem, "round_before_weight") != 0);
    ovd_define(plan, "LANES", lanes);
    ovd_define(plan, "THREADS", lanes * teams);
    ovd_define(plan, "SHORT", short_rows);
    ovd_define(plan, "SLICED", m > 1 && (inner || x_rows.stride[0] != n || y_rows.stride[0] != n));

    struct ovd_launch *launch =
        ovd_launch(plan, short_rows ? "rms_norm_short" : "rms_norm", (uint32_t)divide_up(m, teams),
                   (uint32_t)(lanes * teams));
    ovd_pass_tensor(launch, x);
    ovd_pass_tensor(launch, weight);
    ovd_pass_tensor(launch, y);
    ovd_pass_tensor(launch, ovd_operand(problem, "rstd"));
    ovd_pass_scalar(launch, problem, "eps");
    ovd_pass_scalar(launch, problem, "weight_offset");
    ovd_pass_integer(launch, m);
    if (short_rows)
        return;
    launch->early_start = target->sm >= 90;
    ovd_pass_integer(launch, (prefetch_rows < m ? prefetch_rows : m) / (2 * teams));
    ovd_pass_integer(launch, inner ? x_rows.size[1] : m);
    ovd_pass_integer(launch, x_rows.stride[0] / pack_values);
    ovd_pass_integer(launch, x_rows.stride[inner] / pack_values);
    ovd_pass_integer(launch, y_rows.stride[0] * ovd_dtype_bytes(y->dtype) / PACK_BYTES);
}
