/* One call with its tensors in host memory, and what its time is measured against. */
#pragma once

#include "kernels/check/op_data.h"
#include "kernels/contract/call.h"

/* Starts as zeros. */
struct sample {
    struct call call;
    struct op_data data;
    double bytes; /* the least that must be read and written */
    double flops; /* 0 unless arithmetic is what matters */
};

/* The call that these keys describe, with zeroed tensors. */
void sample_allocate(struct sample *sample, const struct op *op, const char *keys);

/* The same with generated inputs, for an op that must move each tensor once. */
void sample_generate(struct sample *sample, const struct op *op, const char *keys);

/* Puts the outputs back as they were before any run: NaN, unless the call updates them. */
void sample_reset(struct sample *sample);
void sample_free(struct sample *sample);
