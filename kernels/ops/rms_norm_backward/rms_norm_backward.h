/* What the files of the rms_norm_backward op share. */
#pragma once

#include "kernels/contract/op.h"

enum {
    BACKWARD_DY,
    BACKWARD_X,
    BACKWARD_RSTD,
    BACKWARD_WEIGHT,
    BACKWARD_DRESIDUAL,
    BACKWARD_DX,
    BACKWARD_DWEIGHT,
    BACKWARD_DBIAS,
    BACKWARD_OPERANDS,
};
enum { BACKWARD_WEIGHT_OFFSET };

extern const struct op rms_norm_backward_op;
extern const char rms_norm_backward_cuda_image[];

void rms_norm_backward_verify(const struct ovd_problem *problem, const struct op_data *data,
                              struct accuracy *result);

void rms_norm_backward_plan_host(const struct ovd_problem *problem, const struct ovd_target *target,
                                 struct ovd_plan *plan);
void rms_norm_backward_plan_cuda(const struct ovd_problem *problem, const struct ovd_target *target,
                                 struct ovd_plan *plan);
ovd_host_kernel rms_norm_backward_host_reference;
