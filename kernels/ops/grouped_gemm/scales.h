/* The sizes of the scale tensors that come with e4m3 operands. */
#pragma once

#include "kernels/ops/grouped_gemm/grouped_gemm.h"

/* The sizes that GEMM_SCALE_A or GEMM_SCALE_B must have with this scaling, contiguous. */
struct ovd_layout gemm_scale_layout(const struct gemm *gemm, int scaling, int operand);

/* Checks the scales' presence and sizes. The ranks, dtypes and groups must have been checked. */
int gemm_check_scales(const struct ovd_problem *problem, const struct gemm *gemm,
                      struct error *err);
