#include "kernels/random.h"

#include <math.h>

#include "ovd_half.h"

float random_uniform(uint64_t seed, uint64_t index)
{
    /* Two rounds of multiply and fold, with the fractions of the golden ratio and of pi. */
    uint64_t bits = (index + seed * UINT64_C(0x243f6a8885a308d3)) * UINT64_C(0x9e3779b97f4a7c15);

    bits = (bits ^ bits >> 32) * UINT64_C(0x243f6a8885a308d3);
    return (float)(int32_t)(bits >> 40) * 0x1p-23F - 1;
}

void random_fill(const struct ovd_operand *operand, void *data, uint64_t seed,
                 struct random_range range)
{
    const struct ovd_layout *layout = &operand->layout;

    if (!operand->dtype)
        return;

    int64_t columns = ovd_columns(layout), rows = columns ? ovd_rows(layout) : 0;
    int64_t stride = layout->stride[layout->rank - 1];
    seed = seed * OVD_MAX_OPERANDS + (uint64_t)operand->index;
    for (int64_t row = 0; row < rows; row++) {
        int64_t start = ovd_offset(layout, layout->rank - 1, row);
        float radius =
            range.radius / powf(range.spread, fabsf(random_uniform(~seed, (uint64_t)row)));
        for (int64_t i = 0; i < columns; i++) {
            float value = random_uniform(seed, (uint64_t)(row * columns + i));
            ovd_store(operand->dtype, data, start + i * stride, range.centre + radius * value);
        }
    }
}
