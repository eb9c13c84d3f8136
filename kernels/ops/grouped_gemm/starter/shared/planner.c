/* Sees each call's shapes, but not its data. It declines the call, or says how to run it. */
#include "groups.h"

static int form_of(const struct ovd_problem *problem)
{
    int shared_a = ovd_operand(problem, "a")->layout.rank == 2;
    int shared_b = ovd_operand(problem, "b")->layout.rank == 2;

    if (shared_a || shared_b)
        return !shared_b ? FORM_M : !shared_a ? FORM_N : FORM_K;
    return ovd_operand(problem, "counts") ? FORM_MASKED : FORM_BATCHED;
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    int form = form_of(problem);
    const struct ovd_operand *a = ovd_operand(problem, "a"), *b = ovd_operand(problem, "b");
    const struct ovd_operand *out = ovd_operand(problem, "out");
    /* An operand that the caller left out is NULL, as this one is in the batched form. */
    const struct ovd_operand *bounds =
        ovd_operand(problem, form == FORM_MASKED ? "counts" : "offs");
    int64_t groups = (bounds ? bounds : a)->layout.size[0];

    /* Decline all that the kernel cannot do. The next override, or the reference, then serves. */
    if (a->dtype == OVD_E4M3) {
        ovd_decline(plan, "it does not take e4m3, which comes with scale_a and scale_b");
        return;
    }
    if (target->sm && a->dtype == OVD_F32) {
        ovd_decline(plan, "on a GPU it takes only bf16 and f16");
        return;
    }
    if (bounds && groups > 1 && bounds->layout.stride[0] != 1) {
        ovd_decline(plan, "%s has gaps", bounds->name);
        return;
    }

    /* Each set of definitions is compiled separately, so sizes go as arguments. */
    ovd_define(plan, "FORM", form);
    ovd_define(plan, "DTYPE", a->dtype);
    ovd_define(plan, "OUT_DTYPE", out->dtype);
    ovd_define(plan, "ACCUMULATE", ovd_scalar(problem, "accumulate") != 0);
    if (target->sm) {
        ovd_define(plan, "A_K_MAJOR", strides_of(&a->layout).column == 1);
        ovd_define(plan, "B_K_MAJOR", strides_of(&b->layout).row == 1);
    }

    /*
     * Only the kernel sees the groups' sizes, so blocks take turns at whatever tiles there are. The
     * host back end ignores blocks and threads. The kernel's arguments follow, in order.
     */
    struct ovd_launch *launch =
        ovd_launch(plan, "grouped_gemm", 12 * (uint32_t)target->multiprocessors, 128);
    ovd_pass_tensor(launch, a);
    ovd_pass_tensor(launch, b);
    ovd_pass_tensor(launch, out);
    ovd_pass_tensor(launch, bounds);
    ovd_pass_layout(launch, a);
    ovd_pass_layout(launch, b);
    ovd_pass_layout(launch, out);
    ovd_pass_integer(launch, groups);
    ovd_pass_integer(launch, a->layout.size[a->layout.rank - 2]);
    ovd_pass_integer(launch, ovd_columns(&b->layout));
    ovd_pass_integer(launch, ovd_columns(&a->layout));
}
