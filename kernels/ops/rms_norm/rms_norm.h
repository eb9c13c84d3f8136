/* What the files of the rms_norm op share. */
#pragma once

#include "kernels/contract/op.h"
#include "ovd_half.h"

enum {
    RMS_NORM_X,
    RMS_NORM_WEIGHT,
    RMS_NORM_Y,
    RMS_NORM_RSTD,
    RMS_NORM_BIAS,
    RMS_NORM_RESIDUAL,
    RMS_NORM_RESIDUAL_OUT,
};
enum { RMS_NORM_EPS, RMS_NORM_WEIGHT_OFFSET, RMS_NORM_ROUND_BEFORE_WEIGHT };

extern const struct op rms_norm_op;
extern const char rms_norm_cuda_image[];

void rms_norm_generate(const struct ovd_problem *problem, const struct filler *filler,
                       uint64_t seed);
struct op_noise rms_norm_noise(const struct ovd_problem *problem, int output, unsigned round);
op_verify rms_norm_verify;
op_plan rms_norm_plan_host, rms_norm_plan_cuda;
ovd_host_kernel rms_norm_host_reference;

/* One row of a tensor. `data` is NULL if the tensor is absent. */
struct rms_norm_row {
    int dtype;
    const void *data;
    int64_t first, step;
};

struct rms_norm_row rms_norm_row_of(int dtype, const void *data, const struct ovd_layout *layout,
                                    int64_t row);

static inline float rms_norm_load(const struct rms_norm_row *row, int64_t i)
{
    return ovd_load(row->dtype, row->data, row->first + i * row->step);
}

/* An element of h, which is what gets normalised: x, or x + residual rounded to x's dtype. */
static inline float rms_norm_h(const struct rms_norm_row *x, const struct rms_norm_row *residual,
                               int64_t i)
{
    float value = rms_norm_load(x, i);

    return residual->data ? ovd_round(x->dtype, value + rms_norm_load(residual, i)) : value;
}
