/* Sees each call's shapes, but not its data. It declines the call, or says how to run it. */
#include "call.h"

/* The kernels move 16 bytes at a time, so every row must start at a multiple of 16. */
static int has_aligned_rows(const struct ovd_problem *problem)
{
    for (int i = AT_DY; i <= AT_DX; i++) {
        const struct ovd_operand *operand = &problem->operands[i];
        if (operand->dtype && i != AT_RSTD &&
            (operand->align < 16 || row_stride(operand) * ovd_dtype_bytes(operand->dtype) % 16))
            return 0;
    }
    return 1;
}

static void add_launch(const struct ovd_problem *problem, struct ovd_plan *plan, const char *kernel,
                       int64_t blocks, uint32_t threads, int64_t bands)
{
    struct ovd_launch *launch = ovd_launch(plan, kernel, (uint32_t)blocks, threads);

    pass_call(problem, launch);
    ovd_pass_integer(launch, bands);
    ovd_pass_workspace(launch, 0);
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_operand *operands = problem->operands;
    int64_t rows = ovd_rows(&operands[AT_X].layout), n = ovd_columns(&operands[AT_X].layout);

    /* Decline all that the kernels cannot do. The next override, or the reference, then serves. */
    (void)target;
    if (rows == 0 || rows > INT32_MAX || n == 0 || n > 32768 || n % 8) {
        ovd_decline(plan, "it takes 1 to 2^31 - 1 rows, of a multiple of 8 elements up to 32768");
        return;
    }
    if (!has_plain_rows(problem) || !has_aligned_rows(problem)) {
        ovd_decline(plan, "it takes only evenly spaced rows, with no gaps and aligned to 16 bytes");
        return;
    }

    /* Large blocks keep few long rows in flight, so each is still in L2 for its second read. */
    uint32_t threads = n <= 512 ? 32 : n <= 2048 ? 128 : n <= 4096 ? 256 : 512;

    define_dtypes(problem, plan);
    if (operands[AT_DX].dtype)
        add_launch(problem, plan, "input_gradient", rows, threads, 0);
    if (!operands[AT_DWEIGHT].dtype && !operands[AT_DBIAS].dtype)
        return;

    /* Enough bands of rows to fill the GPU. Each leaves its two rows of sums in the workspace. */
    int64_t tiles = (n + 255) / 256, bands = (rows + 63) / 64;
    if (bands > 1024 / tiles)
        bands = 1024 / tiles;
    plan->workspace_bytes = bands * 2 * n * (int64_t)sizeof(float);
    add_launch(problem, plan, "sum_bands", tiles * bands, 256, bands);
    add_launch(problem, plan, "add_bands", n / 8, 256, bands);
}
