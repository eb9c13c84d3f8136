/* For the RMSNorm planners: which layouts the kernels support, and how rows are passed to them. */
#ifndef OPERANDS_H
#define OPERANDS_H

#include <ovd_override.h>

#define PACK_BYTES 16

static inline int dtype_of(const struct ovd_operand *operand)
{
    return operand ? operand->dtype : 0;
}

/* The leading dimensions, which number the rows, merged where their strides allow. */
static inline struct ovd_layout rows_of(const struct ovd_operand *operand)
{
    return ovd_collapse(&operand->layout, operand->layout.rank - 1);
}

static inline int is_contiguous(const struct ovd_operand *operand)
{
    struct ovd_layout flat = ovd_collapse(&operand->layout, operand->layout.rank);

    return flat.rank <= 1 && flat.stride[0] == flat.rank;
}

static inline int is_unaligned(const struct ovd_operand *operand)
{
    return operand && operand->align < PACK_BYTES;
}

/* Why the kernels do not support an operand's layout, or NULL if they do. */
static inline const char *why_unsupported(const struct ovd_operand *operand)
{
    const struct ovd_layout *layout = &operand->layout;

    if (strcmp(operand->name, "rstd") == 0)
        return is_contiguous(operand) ? NULL : "is not contiguous";
    if (ovd_columns(layout) > 1 && layout->stride[layout->rank - 1] != 1)
        return "has gaps within a row";
    return rows_of(operand).rank > 2 ? "has rows that are spaced too unevenly" : NULL;
}

static inline int declines(const struct ovd_problem *problem, struct ovd_plan *plan)
{
    const struct ovd_layout *x = &ovd_operand(problem, "x")->layout;

    if (ovd_rows(x) == 0 || ovd_columns(x) == 0)
        ovd_decline(plan, "the tensors are empty");
    else if (ovd_rows(x) > INT32_MAX)
        ovd_decline(plan, "there are 2^31 rows or more");
    for (int i = 0; i < OVD_MAX_OPERANDS && !*plan->declined; i++) {
        const struct ovd_operand *operand = &problem->operands[i];
        const char *why = operand->dtype ? why_unsupported(operand) : NULL;
        if (why)
            ovd_decline(plan, "%s %s", operand->name, why);
    }
    return *plan->declined;
}

/* The tensors that have x's sizes, in the kernel's order. Absent ones are NULL. */
#define ROW_TENSORS 4
struct row_tensors {
    const struct ovd_operand *operands[ROW_TENSORS];
    int strided;    /* some have gaps between their rows */
    int misaligned; /* some rows start or end off a 16-byte boundary */
};

static inline struct row_tensors find_rows(const struct ovd_problem *problem,
                                           const char *const names[ROW_TENSORS])
{
    struct row_tensors tensors = {0};

    for (int i = 0; i < ROW_TENSORS; i++) {
        const struct ovd_operand *operand = tensors.operands[i] = ovd_operand(problem, names[i]);
        if (!operand)
            continue;
        struct ovd_layout rows = rows_of(operand);
        int64_t lengths = rows.stride[0] | rows.stride[1] | ovd_columns(&operand->layout);
        tensors.strided |= !is_contiguous(operand);
        tensors.misaligned |=
            is_unaligned(operand) || lengths % (PACK_BYTES / ovd_dtype_bytes(operand->dtype));
    }
    return tensors;
}

/* For each tensor, passes the arguments that the kernel declares with ROWS_PARAMETERS. */
static inline void pass_rows(struct ovd_launch *launch, const struct row_tensors *tensors)
{
    for (int i = 0; i < ROW_TENSORS; i++) {
        const struct ovd_operand *operand = tensors->operands[i];
        struct ovd_layout rows = operand ? rows_of(operand) : (struct ovd_layout){0};

        ovd_pass_tensor(launch, operand);
        ovd_pass_integer(launch, rows.rank == 2 ? rows.size[1] : 1);
        ovd_pass_integer(launch, rows.stride[0]);
        ovd_pass_integer(launch, rows.stride[1]);
    }
}

#endif /* OPERANDS_H */
