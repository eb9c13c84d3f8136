/* What the C files of the grouped_gemm op share. */
#pragma once

#include "kernels/contract/op.h"
#include "kernels/ops/grouped_gemm/pieces.h"

#define GEMM_MAX_GROUPS 4096

enum {
    GEMM_A,
    GEMM_B,
    GEMM_OFFS,
    GEMM_COUNTS,
    GEMM_OUT,
    GEMM_SCALE_A,
    GEMM_SCALE_B,
    GEMM_OPERANDS
};
enum { GEMM_ACCUMULATE };

/* The attributes, and the values of the three layouts. */
enum {
    GEMM_ATTR_FORM,
    GEMM_ATTR_GROUPS,
    GEMM_ATTR_M,
    GEMM_ATTR_N,
    GEMM_ATTR_K,
    GEMM_ATTR_DTYPE,
    GEMM_ATTR_SCALING,
    GEMM_ATTR_OUT_DTYPE,
    GEMM_ATTR_ACCUMULATE,
    GEMM_ATTR_A_LAYOUT,
    GEMM_ATTR_B_LAYOUT,
    GEMM_ATTR_OUT_LAYOUT,
    GEMM_ATTR_ALIGN,
    GEMM_ATTR_OUT_ALIGN,
};
enum { GEMM_ROW_MAJOR, GEMM_COLUMN_MAJOR, GEMM_STRIDED };

/* The value of `dtype` for e4m3. The others are as in OP_FLOAT_WORDS. */
enum { GEMM_DTYPE_E4M3 = OVD_BF16 - OVD_F32 + 1 };

extern const struct op grouped_gemm_op;
extern const char grouped_gemm_cuda_image[];
extern const char *const gemm_scaling_words[];

/* GEMM_OFFS or GEMM_COUNTS. The operand is absent in the batched form. */
static inline int gemm_bounds_index(const struct ovd_problem *problem)
{
    return problem->operands[GEMM_COUNTS].dtype ? GEMM_COUNTS : GEMM_OFFS;
}

static inline bool gemm_accumulates(const struct ovd_problem *problem)
{
    return problem->scalars[GEMM_ACCUMULATE].value != 0;
}

/* Whether out's old contents matter: they are added to, or kept past a group's count. */
static inline bool gemm_updates_out(const struct ovd_problem *problem)
{
    return gemm_accumulates(problem) || problem->operands[GEMM_COUNTS].dtype;
}

/* The dtype of out for inputs of this dtype, unless the caller asks for f32. */
static inline int gemm_out_dtype(int dtype)
{
    return dtype == OVD_E4M3 ? OVD_BF16 : dtype;
}

/* The problem's form, sizes and strides. a and b must have 2 or 3 dimensions. */
struct gemm gemm_of(const struct ovd_problem *problem);

/* The sizes that `out` must have, contiguous. */
struct ovd_layout gemm_out_layout(const struct gemm *gemm);

/* The first step of gemm_generate: fills every input but offs and counts. */
void gemm_fill_matrices(const struct ovd_problem *problem, const struct filler *filler,
                        uint64_t seed);

void gemm_describe(const struct ovd_problem *problem, int64_t *values);
int gemm_example(const int64_t *values, struct call *call, struct error *err);
void gemm_add_outputs(const int64_t *values, struct call *call);
void gemm_generate(const struct ovd_problem *problem, const struct filler *filler, uint64_t seed);
unsigned gemm_round_count(const struct ovd_problem *problem);
struct op_noise gemm_noise(const struct ovd_problem *problem, int output, unsigned round);
op_verify gemm_verify;
op_plan gemm_plan_host, gemm_plan_cuda;
op_narrow gemm_narrow;
ovd_host_kernel gemm_host_reference;
