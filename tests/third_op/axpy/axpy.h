/*
 * axpy: y += alpha * x, for two vectors of one dtype and size, with any strides. Each element is
 * one fused multiply-add in fp32, rounded to the dtype.
 */
#pragma once

#include "kernels/contract/op.h"

enum { AXPY_X, AXPY_Y };
enum { AXPY_ALPHA };

extern const struct op axpy_op;
extern const char axpy_cuda_image[]; /* the build makes it from reference_cuda.cu */

void axpy_verify(const struct ovd_problem *problem, const struct op_data *data,
                 struct accuracy *result);

void axpy_plan(const struct ovd_problem *problem, const struct ovd_target *target,
               struct ovd_plan *plan);
ovd_host_kernel axpy_host_reference;
