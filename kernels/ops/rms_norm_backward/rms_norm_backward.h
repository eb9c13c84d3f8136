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

void rms_norm_backward_generate(const struct ovd_problem *problem, const struct filler *filler,
                                uint64_t seed);
struct op_noise rms_norm_backward_noise(const struct ovd_problem *problem, int output,
                                        unsigned round);
op_verify rms_norm_backward_verify;
op_plan rms_norm_backward_plan_host, rms_norm_backward_plan_cuda;
ovd_host_kernel rms_norm_backward_host_reference;
