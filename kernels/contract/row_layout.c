#include "kernels/contract/row_layout.h"

#include <stddef.h>

#include "kernels/contract/layout.h"

const char *const row_layout_words[] = {"contiguous", "sliced", "strided", NULL};

static int64_t kind_of(const struct ovd_layout *layout, bool has_rows)
{
    struct ovd_layout flat = ovd_collapse(layout, layout->rank);

    if (layout_elements(layout) <= 1 || (flat.rank == 1 && flat.stride[0] == 1))
        return ROWS_CONTIGUOUS;
    if (has_rows && (ovd_columns(layout) == 1 || layout->stride[layout->rank - 1] == 1))
        return ROWS_SLICED;
    return ROWS_STRIDED;
}

struct row_layout row_layout_of(const struct ovd_problem *problem, int per_row)
{
    int64_t hardest = ROWS_CONTIGUOUS, addresses = OVD_MAX_ALIGN;

    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        const struct ovd_operand *operand = &problem->operands[i];
        if (!operand->dtype)
            continue;
        int64_t kind = kind_of(&operand->layout, i != per_row);
        if (kind > hardest)
            hardest = kind;
        if (i != per_row)
            addresses |= operand->align;
        for (int d = 0; kind == ROWS_SLICED && d + 1 < operand->layout.rank; d++)
            addresses |= operand->layout.stride[d] * ovd_dtype_bytes(operand->dtype);
    }
    return (struct row_layout){hardest, addresses & -addresses};
}

void row_layout_spread(struct ovd_layout *matrix, int64_t kind)
{
    /* layout_contiguous keeps strides under 2^48, so widening them cannot overflow. */
    if (kind == ROWS_SLICED)
        matrix->stride[0] = (matrix->stride[0] / OVD_MAX_ALIGN + 2) * OVD_MAX_ALIGN;
    for (int d = 0; kind == ROWS_STRIDED && d < 2; d++)
        matrix->stride[d] *= 2;
}
