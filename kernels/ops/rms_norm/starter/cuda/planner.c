/* Sees each call's shapes, but not its data. It declines the call, or says how to run it. */
#include "rows.h"

/* The kernel moves 16 bytes at a time, so every row must start at a multiple of 16. */
static int is_misaligned(const struct ovd_operand *operand)
{
    return operand &&
           (operand->align < 16 || row_stride(operand) * ovd_dtype_bytes(operand->dtype) % 16);
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_operand *x = ovd_operand(problem, "x"), *y = ovd_operand(problem, "y");
    const struct ovd_operand *weight = ovd_operand(problem, "weight");
    const struct ovd_operand *rstd = ovd_operand(problem, "rstd");
    const struct ovd_operand *bias = ovd_operand(problem, "bias");
    const struct ovd_operand *residual = ovd_operand(problem, "residual");
    const struct ovd_operand *residual_out = ovd_operand(problem, "residual_out");
    int64_t rows = ovd_rows(&x->layout);
    int64_t n = ovd_columns(&x->layout);

    /* Decline all that the kernel cannot do. The next override, or the reference, then serves. */
    (void)target;
    if (rows == 0 || rows > INT32_MAX || n == 0 || n > 32768 || n % 8) {
        ovd_decline(plan, "it takes 1 to 2^31 - 1 rows, of a multiple of 8 elements up to 32768");
        return;
    }
    if (row_stride(x) < 0 || row_stride(y) < 0 || has_gaps(weight) || has_gaps(rstd) ||
        has_gaps(bias) || has_gaps(residual) || has_gaps(residual_out)) {
        ovd_decline(plan, "it takes x and y as evenly spaced rows, and the rest with no gaps");
        return;
    }
    if (is_misaligned(x) || is_misaligned(y) || is_misaligned(weight) || is_misaligned(bias) ||
        is_misaligned(residual) || is_misaligned(residual_out)) {
        ovd_decline(plan, "a row is not aligned to 16 bytes");
        return;
    }

    /* Each set of definitions is compiled separately, so sizes go as arguments. */
    ovd_define(plan, "DTYPE", x->dtype);
    ovd_define(plan, "WEIGHT", weight ? weight->dtype : 0);
    ovd_define(plan, "OUT_DTYPE", y->dtype);
    ovd_define(plan, "ROUND", ovd_scalar(problem, "round_before_weight") != 0);
    ovd_define(plan, "BIAS", bias ? bias->dtype : 0);
    ovd_define(plan, "RESIDUAL", residual != NULL);

    /* Long rows get large blocks, so that few are under way and the second read hits the cache. */
    uint32_t threads = n <= 512 ? 32 : n <= 2048 ? 128 : n <= 4096 ? 256 : 512;

    /* A block for each row, and then the kernel's arguments, in order. */
    struct ovd_launch *launch = ovd_launch(plan, "rms_norm", (uint32_t)rows, threads);
    ovd_pass_tensor(launch, x);
    ovd_pass_tensor(launch, weight);
    ovd_pass_tensor(launch, y);
    ovd_pass_tensor(launch, rstd);
    ovd_pass_integer(launch, n);
    ovd_pass_integer(launch, row_stride(x));
    ovd_pass_integer(launch, row_stride(y));
    ovd_pass_scalar(launch, problem, "eps");
    ovd_pass_scalar(launch, problem, "weight_offset");
    ovd_pass_tensor(launch, bias);
    ovd_pass_tensor(launch, residual);
    ovd_pass_tensor(launch, residual_out);
}
