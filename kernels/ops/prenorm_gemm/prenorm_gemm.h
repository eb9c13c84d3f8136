/* What the files of the prenorm_gemm op share. */
#pragma once

#include "kernels/contract/op.h"

enum { PRENORM_A, PRENORM_B, PRENORM_OUT, PRENORM_SQR_SUM, PRENORM_OPERANDS };

/*
 * The references' arguments are a tensor and a layout for each operand. This slot and the next then
 * give the range of rows to compute.
 */
#define PRENORM_ROWS_SLOT (2 * PRENORM_OPERANDS)

/* f16 has as many bits of precision as TF32, so out gets its tolerance. */
#define PRENORM_LIKE_TF32 OVD_F16

extern const struct op prenorm_gemm_op;
extern const char prenorm_gemm_cuda_image[];

void prenorm_gemm_verify(const struct ovd_problem *problem, const struct op_data *data,
                         struct accuracy *result);

void prenorm_gemm_plan_host(const struct ovd_problem *problem, const struct ovd_target *target,
                            struct ovd_plan *plan);
void prenorm_gemm_plan_cuda(const struct ovd_problem *problem, const struct ovd_target *target,
                            struct ovd_plan *plan);
void prenorm_gemm_narrow(const struct ovd_problem *problem, const struct offset_range *parts,
                         struct ovd_plan *plan);
ovd_host_kernel prenorm_gemm_host_reference;
