/* A generated call of grouped_gemm in this process's memory. */
#pragma once

#include <stdlib.h>

#include "base/alloc.h"
#include "example.h"
#include "kernels/check/accuracy.h"
#include "kernels/check/op_data.h"
#include "kernels/check/random.h"
#include "kernels/contract/plan.h"
#include "kernels/ops/grouped_gemm/grouped_gemm.h"

struct gemm_sample {
    struct call call;
    struct op_data data;
};

static inline struct gemm_sample gemm_sample_in(unsigned round, const char *keys, uint64_t seed)
{
    struct gemm_sample sample = {example_of(&grouped_gemm_op, keys)};

    for (int i = 0; i < GEMM_OPERANDS; i++)
        sample.data.now[i] = alloc_zeroed(call_operand_bytes(&sample.call.problem.operands[i]), 1);

    struct filler filler = random_host_filler(sample.data.now);
    filler.round = round;
    gemm_generate(&sample.call.problem, &filler, seed);
    op_data_remember(&grouped_gemm_op, &sample.call.problem, &sample.data);
    return sample;
}

static inline struct gemm_sample gemm_sample(const char *keys, uint64_t seed)
{
    return gemm_sample_in(0, keys, seed);
}

/* On the host's reference. */
static inline void gemm_sample_run(const struct gemm_sample *sample)
{
    struct plan_memory memory = {0};
    union ovd_arg args[OVD_MAX_SLOTS];
    struct ovd_plan plan = {0};

    memcpy(memory.operands, sample->data.now, sizeof memory.operands);
    gemm_plan_host(&sample->call.problem, &(struct ovd_target){0}, &plan);
    plan_bind(&plan.launches[0], &sample->call.problem, &memory, args);
    gemm_host_reference(args);
}

static inline struct accuracy gemm_sample_verify(const struct gemm_sample *sample)
{
    struct accuracy accuracy = {0};

    gemm_verify(&sample->call.problem, &sample->data, &accuracy);
    return accuracy;
}

static inline void gemm_sample_free(struct gemm_sample *sample)
{
    op_data_forget(&sample->data);
    for (int i = 0; i < GEMM_OPERANDS; i++)
        free(sample->data.now[i]);
}
