/* The gradients in fp64, a tile at a time, for the host reference to store and the check to judge.
 */
#pragma once

#include "kernels/check/accuracy.h"
#include "kernels/ops/rms_norm_backward/rms_norm_backward.h"

#define BACKWARD_TILE 256

struct backward_tensor {
    int dtype; /* 0 if the caller left it out */
    void *data;
    const struct ovd_layout *layout;
};

struct backward_call {
    struct backward_tensor tensors[BACKWARD_OPERANDS];
    float weight_offset;
    const struct accuracy *check; /* if not NULL, the tiles that it does not want may be left out */
};

/* Neighbours in one row of one output. */
struct backward_tile {
    int operand;
    int64_t row, column, count;
    double exact[BACKWARD_TILE];
    double
        doubt[BACKWARD_TILE]; /* how far fp32 arithmetic may stray; infinite if it may overflow */
};

typedef void backward_sink(const struct backward_call *call, struct backward_tile *tile,
                           void *context);

/* Gives `sink` each tile of each output that the call has. */
void backward_exact(const struct backward_call *call, backward_sink *sink, void *context);

/* The elements of `tensor` that lie where the tile does. */
void backward_load(const struct backward_tensor *tensor, const struct backward_tile *tile,
                   float *values);
void backward_store(const struct backward_tensor *tensor, const struct backward_tile *tile);
