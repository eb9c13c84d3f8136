/* Checks axpy's output against fp64. */
#include "axpy.h"
#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "ovd_half.h"

/* A fused multiply-add is accurate even where it cancels, so each element can be a tile. */
void axpy_verify(const struct ovd_problem *problem, const struct op_data *data,
                 struct accuracy *result)
{
    const struct ovd_operand *x = &problem->operands[AXPY_X], *y = &problem->operands[AXPY_Y];
    double alpha = (float)problem->scalars[AXPY_ALPHA].value; /* as kernels get it */

    for (int64_t i = 0; i < y->layout.size[0]; i++) {
        int64_t from = i * x->layout.stride[0], to = i * y->layout.stride[0];
        double exact = alpha * ovd_load(x->dtype, data->now[AXPY_X], from) +
                       ovd_load(y->dtype, data->before[AXPY_Y], to);
        float got = ovd_load(y->dtype, data->now[AXPY_Y], to);

        accuracy_add(result, &(struct accuracy_tile){"y", y->dtype, i, 1, &got, &exact});
    }
}
