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

void prenorm_gemm_generate(const struct ovd_problem *problem, const struct filler *filler,
                           uint64_t seed);
struct op_noise prenorm_gemm_noise(const struct ovd_problem *problem, int output, unsigned round);
op_verify prenorm_gemm_verify;
op_plan prenorm_gemm_plan_host, prenorm_gemm_plan_cuda;
op_narrow prenorm_gemm_narrow;
ovd_host_kernel prenorm_gemm_host_reference;
