/* Computes the gradients in fp64, a tile at a time, for the host reference and for the check. */
#pragma once

#include "kernels/check/accuracy.h"
#include "kernels/ops/rms_norm_backward/rms_norm_backward.h"

#define BACKWARD_TILE 256

struct backward_tensor {
    int dtype; /* 0 if the caller left it out */
    void *data;
    const struct ovd_layout *layout;
    const char *name; /* only the check sets this */
};

struct backward_call {
    struct backward_tensor tensors[BACKWARD_OPERANDS];
    float weight_offset;
    /* If not NULL, tiles for which accuracy_wants is false may be skipped. */
    const struct accuracy *check;
};

/* Adjacent elements in one row of one output. */
struct backward_tile {
    int operand;
    int64_t row, column, count;
    double exact[BACKWARD_TILE];
    /* The error to allow for fp32 arithmetic. Infinite if that may overflow. */
    double error_bound[BACKWARD_TILE];
};

typedef void backward_sink(const struct backward_call *call, struct backward_tile *tile,
                           void *context);

/* Gives `sink` each tile of each output that the call has. */
void backward_exact(const struct backward_call *call, backward_sink *sink, void *context);

/* Load and store the elements of `tensor` at the tile's position. */
void backward_load(const struct backward_tensor *tensor, const struct backward_tile *tile,
                   float *values);
void backward_store(const struct backward_tensor *tensor, const struct backward_tile *tile);
