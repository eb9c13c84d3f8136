/* What the files of the rms_norm op share. */
#pragma once

#include "kernels/op.h"

enum { RMS_NORM_X, RMS_NORM_WEIGHT, RMS_NORM_Y, RMS_NORM_RSTD };
enum { RMS_NORM_EPS, RMS_NORM_WEIGHT_OFFSET, RMS_NORM_ROUND_BEFORE_WEIGHT };

extern const struct op rms_norm_op;
extern const char rms_norm_cuda_image[];

void rms_norm_verify(const struct ovd_problem *problem, const struct op_data *data,
                     struct accuracy *result);

void rms_norm_plan_host(const struct ovd_problem *problem, const struct ovd_target *target,
                        struct ovd_plan *plan);
void rms_norm_plan_cuda(const struct ovd_problem *problem, const struct ovd_target *target,
                        struct ovd_plan *plan);
ovd_host_kernel rms_norm_host_reference;

/* The sum of the squares of one row of x, in fp64. */
double rms_norm_row_squares(int dtype, const void *x, const struct ovd_layout *layout, int64_t row);
