#include <ovd_override.h>

static int has_unit_stride(const struct ovd_operand *operand)
{
    return !operand || ovd_columns(&operand->layout) == 1 ||
           operand->layout.stride[operand->layout.rank - 1] == 1;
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

    (void)target;
    if (ovd_rows(&x->layout) == 0 || ovd_columns(&x->layout) == 0) {
        ovd_decline(plan, "the tensors are empty");
        return;
    }
    if (!has_unit_stride(x) || !has_unit_stride(y) || !has_unit_stride(weight) ||
        !has_unit_stride(bias) || !has_unit_stride(residual) || !has_unit_stride(residual_out)) {
        ovd_decline(plan, "the elements of a row are not next to each other");
        return;
    }

    ovd_define(plan, "DTYPE", x->dtype);
    ovd_define(plan, "WEIGHT", weight ? weight->dtype : 0);
    ovd_define(plan, "OUT_DTYPE", y->dtype);
    ovd_define(plan, "OFFSET", ovd_scalar(problem, "weight_offset") != 0);
    ovd_define(plan, "ROUND", ovd_scalar(problem, "round_before_weight") != 0);
    ovd_define(plan, "BIAS", bias ? bias->dtype : 0);
    ovd_define(plan, "RESIDUAL", residual != NULL);

    struct ovd_launch *launch = ovd_launch(plan, "rms_norm", 1, 1);
    ovd_pass_tensor(launch, x);
    ovd_pass_layout(launch, x);
    ovd_pass_tensor(launch, y);
    ovd_pass_layout(launch, y);
    ovd_pass_tensor(launch, rstd);
    ovd_pass_layout(launch, rstd);
    ovd_pass_tensor(launch, weight);
    ovd_pass_scalar(launch, problem, "eps");
    ovd_pass_scalar(launch, problem, "weight_offset");
    ovd_pass_tensor(launch, bias);
    ovd_pass_tensor(launch, residual);
    ovd_pass_layout(launch, residual);
    ovd_pass_tensor(launch, residual_out);
    ovd_pass_layout(launch, residual_out);
}
