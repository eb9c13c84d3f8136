#include "plan.h"

/* A multiprocessor holds three or four blocks of this size, with no thread to spare. */
#define THREADS 512
#define SUMS_OFFSET 256

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    int64_t m = ovd_rows(&ovd_operand(problem, "x")->layout);
    int resident = (target->sm == 80 || target->sm / 10 == 9 || target->sm / 10 == 10) ? 4 : 3;
    struct ovd_launch *clear = ovd_launch(plan, "clear", 1, THREADS), *work = clear + 1;

    plan_rows(problem, "rms_norm", plan);
    work->grid[0] = (uint32_t)(target->multiprocessors * resident);
    work->block[0] = THREADS;
    plan->workspace_bytes = SUMS_OFFSET + 4 * m;
    for (struct ovd_launch *launch = clear; launch <= work; launch++) {
        ovd_pass_workspace(launch, 0);
        ovd_pass_workspace(launch, SUMS_OFFSET);
    }
    ovd_pass_integer(clear, m);
    ovd_define(plan, "THREADS", THREADS);
    ovd_define(plan, "RESIDENT", resident);
}
