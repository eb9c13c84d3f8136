/* A generated call of grouped_gemm in this process's memory. */
#pragma once

#include <stdlib.h>

#include "base/alloc.h"
#include "example.h"
#include "kernels/grouped_gemm/grouped_gemm.h"
#include "kernels/op_data.h"

struct gemm_sample {
    struct call call;
    struct op_data data;
};

static inline struct gemm_sample gemm_sample(const char *keys, uint64_t seed)
{
    struct gemm_sample sample = {example_of(&grouped_gemm_op, keys)};

    for (int i = 0; i < GEMM_OPERANDS; i++)
        sample.data.now[i] = alloc_zeroed(call_operand_bytes(&sample.call.problem.operands[i]), 1);
    op_data_generate(&grouped_gemm_op, &sample.call.problem, &sample.data, seed);
    op_data_remember(&grouped_gemm_op, &sample.call.problem, &sample.data);
    return sample;
}

static inline void gemm_sample_free(struct gemm_sample *sample)
{
    op_data_forget(&sample->data);
    for (int i = 0; i < GEMM_OPERANDS; i++)
        free(sample->data.now[i]);
}
