/* For planners. Operands may have any strides, and these say whether one is evenly spaced rows. */
#pragma once

#include <ovd_override.h>

/* The stride between rows, or -1 if they are unevenly spaced or a row has gaps. */
static inline int64_t row_stride(const struct ovd_operand *operand)
{
    const struct ovd_layout *layout = &operand->layout;
    struct ovd_layout rows = ovd_collapse(layout, layout->rank - 1);
    int dense = ovd_columns(layout) == 1 || layout->stride[layout->rank - 1] == 1;

    return dense && rows.rank <= 1 ? rows.stride[0] : -1;
}

/* `operand` may be NULL, for one that the caller left out. */
static inline int has_gaps(const struct ovd_operand *operand)
{
    if (!operand)
        return 0;

    struct ovd_layout flat = ovd_collapse(&operand->layout, operand->layout.rank);
    return flat.rank > 1 || (flat.rank == 1 && flat.stride[0] != 1);
}
