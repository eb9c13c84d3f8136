/* A generated call of grouped_gemm in this process's memory. */
#pragma once

#include <stdlib.h>

#include "base/alloc.h"
#include "kernels/grouped_gemm/grouped_gemm.h"
#include "kernels/op_data.h"
#include "kernels/shape.h"
#include "unit.h"

struct gemm_sample {
    struct call call;
    struct op_data data;
};

static inline struct call gemm_call(const char *keys)
{
    struct call call;
    struct error err;

    if (shape_example_text(&grouped_gemm_op, keys, &call, &err))
        fail_msg("%s: %s", keys, err.message);
    return call;
}

static inline struct gemm_sample gemm_sample(const char *keys, uint64_t seed)
{
    struct gemm_sample sample = {gemm_call(keys)};

    for (int i = 0; i < GEMM_OPERANDS; i++)
        sample.data.now[i] = alloc_zeroed(call_operand_bytes(&sample.call.problem.operands[i]), 1);
    gemm_generate(&sample.call.problem, sample.data.now, seed);
    op_data_remember(&grouped_gemm_op, &sample.call.problem, &sample.data);
    return sample;
}

static inline void gemm_sample_free(struct gemm_sample *sample)
{
    op_data_forget(&sample->data);
    for (int i = 0; i < GEMM_OPERANDS; i++)
        free(sample->data.now[i]);
}
