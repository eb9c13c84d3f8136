/* One plan serves both of axpy's references, as the host ignores the kernel's name and grid. */
#include "axpy.h"

#define THREADS 256
#define MAX_BLOCKS 4096

void axpy_plan(const struct ovd_problem *problem, const struct ovd_target *target,
               struct ovd_plan *plan)
{
    const struct ovd_operand *x = &problem->operands[AXPY_X], *y = &problem->operands[AXPY_Y];
    int64_t n = x->layout.size[0], blocks = (n + THREADS - 1) / THREADS;

    (void)target;
    /* CUDA refuses an empty grid. */
    if (n == 0)
        return;

    struct ovd_launch *launch =
        ovd_launch(plan, "axpy", blocks < MAX_BLOCKS ? (uint32_t)blocks : MAX_BLOCKS, THREADS);
    ovd_pass_tensor(launch, x);
    ovd_pass_layout(launch, x);
    ovd_pass_tensor(launch, y);
    ovd_pass_layout(launch, y);
    ovd_pass_integer(launch, x->dtype);
    ovd_pass_scalar(launch, problem, "alpha");
}
