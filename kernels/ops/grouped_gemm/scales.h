/* The scales that e4m3 operands come with: which a call must have. */
#pragma once

#include "kernels/ops/grouped_gemm/grouped_gemm.h"

/* The sizes that GEMM_SCALE_A or GEMM_SCALE_B must have with this scaling, contiguous. */
struct ovd_layout gemm_scale_layout(const struct gemm *gemm, int scaling, int operand);

/* The rest of the call must have been checked. */
int gemm_check_scales(const struct ovd_problem *problem, const struct gemm *gemm,
                      struct error *err);
