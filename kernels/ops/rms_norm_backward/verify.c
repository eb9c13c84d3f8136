/* Checks rms_norm_backward's outputs against fp64. */
#include <math.h>

#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/contract/dtype.h"
#include "kernels/ops/rms_norm_backward/exact.h"

static void compare_tile(const struct backward_call *call, struct backward_tile *tile, void *result)
{
    const struct backward_tensor *output = &call->tensors[tile->operand];
    double overflow = dtype_max(output->dtype) * (1 - dtype_tolerance(output->dtype));
    double bound_squares = 0;
    float got[BACKWARD_TILE];

    backward_load(output, tile, got);
    for (int64_t i = 0; i < tile->count; i++) {
        double exact = tile->exact[i], error_bound = tile->error_bound[i];

        if (!isfinite(exact))
            continue;
        if (isinf(error_bound) || (!isfinite(got[i]) && fabs(exact) + error_bound > overflow))
            tile->exact[i] = got[i];
        else
            bound_squares += error_bound * error_bound;
    }
    /* A kernel's partial sums over the rows may be larger than ours, so columns share a bound. */
    accuracy_add(result,
                 &(struct accuracy_tile){output->name, output->dtype,
                                         tile->row * ovd_columns(output->layout) + tile->column,
                                         tile->count, got, tile->exact,
                                         tile->operand == BACKWARD_DX ? tile->error_bound : NULL,
                                         sqrt(bound_squares)});
}

void rms_norm_backward_verify(const struct ovd_problem *problem, const struct op_data *data,
                              struct accuracy *result)
{
    struct backward_call call = {
        .weight_offset = (float)problem->scalars[BACKWARD_WEIGHT_OFFSET].value, .check = result};

    for (int i = 0; i < BACKWARD_OPERANDS; i++) {
        const struct ovd_operand *operand = &problem->operands[i];
        call.tensors[i] =
            (struct backward_tensor){operand->dtype, data->now[i], &operand->layout, operand->name};
    }
    backward_exact(&call, compare_tile, result);
}
