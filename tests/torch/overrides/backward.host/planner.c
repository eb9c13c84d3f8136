#include <ovd_override.h>

/* In the order of the kernel's arguments. The first three may have gaps between their rows. */
static const char *const NAMES[] = {"dy",     "x",  "dresidual", "rstd",
                                    "weight", "dx", "dweight",   "dbias"};
enum { SLICEABLE = 3, TENSORS = 8 };

static int is_plain(const struct ovd_layout *layout, int sliceable)
{
    struct ovd_layout flat = ovd_collapse(layout, layout->rank);

    if (!sliceable)
        return !flat.rank || (flat.rank == 1 && flat.stride[0] == 1);
    return (ovd_columns(layout) == 1 || layout->stride[layout->rank - 1] == 1) &&
           ovd_collapse(layout, layout->rank - 1).rank <= 2;
}

static void pass_rows(struct ovd_launch *launch, const struct ovd_operand *operand)
{
    struct ovd_layout rows = {0};

    if (operand)
        rows = ovd_collapse(&operand->layout, operand->layout.rank - 1);
    ovd_pass_integer(launch, rows.rank == 2 ? rows.size[1] : 1);
    ovd_pass_integer(launch, rows.stride[0]);
    ovd_pass_integer(launch, rows.stride[1]);
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_layout *x = &ovd_operand(problem, "x")->layout;
    int plain = ovd_rows(x) && ovd_columns(x);

    (void)target;
    for (int i = 0; i < TENSORS; i++) {
        const struct ovd_operand *operand = ovd_operand(problem, NAMES[i]);
        plain = plain && (!operand || is_plain(&operand->layout, i < SLICEABLE));
    }
    if (!plain) {
        ovd_decline(plan, "it takes only rows with no gaps in them, and at most two strides");
        return;
    }

    struct ovd_launch *launch = ovd_launch(plan, "backward", 1, 1);
    for (int i = 0; i < TENSORS; i++) {
        const struct ovd_operand *operand = ovd_operand(problem, NAMES[i]);
        ovd_pass_tensor(launch, operand);
        ovd_pass_integer(launch, operand ? operand->dtype : 0);
    }
    for (int i = 0; i < SLICEABLE; i++)
        pass_rows(launch, ovd_operand(problem, NAMES[i]));
    ovd_pass_integer(launch, ovd_rows(x));
    ovd_pass_integer(launch, ovd_columns(x));
    ovd_pass_scalar(launch, problem, "weight_offset");
}
