/* Sees each call's shapes, but not its data. It declines the call, or says how to run it. */
#include "rows.h"
#include "tile.h"

static int has_aligned_rows(const struct ovd_operand *operand)
{
    return operand->align >= 16 && row_stride(operand) >= 0 &&
           row_stride(operand) * ovd_dtype_bytes(operand->dtype) % 16 == 0;
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_operand *a = ovd_operand(problem, "a"), *b = ovd_operand(problem, "b");
    const struct ovd_operand *out = ovd_operand(problem, "out");
    const struct ovd_operand *sqr_sum = ovd_operand(problem, "sqr_sum");
    int64_t m = a->layout.size[0], n = b->layout.size[0], k = a->layout.size[1];
    int64_t tiles = (m + TILE - 1) / TILE * ((n + TILE - 1) / TILE);

    /* Decline all that the kernel cannot do. The next override, or the reference, then serves. */
    (void)target;
    if (tiles == 0 || tiles > INT32_MAX || k == 0 || k % 8) {
        ovd_decline(plan, "it takes 1 to 2^31 - 1 tiles, and a k that is a multiple of 8");
        return;
    }
    if (!has_aligned_rows(a) || !has_aligned_rows(b) || has_gaps(out) || has_gaps(sqr_sum)) {
        ovd_decline(plan, "it takes only dense rows aligned to 16 bytes, and contiguous outputs");
        return;
    }

    /* The host back end ignores the blocks and threads. */
    struct ovd_launch *launch = ovd_launch(plan, "prenorm_gemm", (uint32_t)tiles, THREADS);
    ovd_pass_tensor(launch, a);
    ovd_pass_tensor(launch, b);
    ovd_pass_tensor(launch, out);
    ovd_pass_tensor(launch, sqr_sum);
    ovd_pass_integer(launch, m);
    ovd_pass_integer(launch, n);
    ovd_pass_integer(launch, k);
    ovd_pass_integer(launch, row_stride(a));
    ovd_pass_integer(launch, row_stride(b));
}
