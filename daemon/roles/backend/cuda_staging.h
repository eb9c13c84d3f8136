/* Temporary GPU memory for one call: its workspace, and copies of its operands in host memory. */
#pragma once

#include "daemon/roles/backend/backend.h"
#include "kernels/launch/cuda_driver.h"

/* Fills in *memory. Returns once the inputs and the updated outputs are on the GPU. */
int staging_begin(const struct execution *execution, CUstream stream, struct plan_memory *memory,
                  struct error *err);

/* Returns once the outputs are in host memory. Gaps between their elements are left alone. */
int staging_copy_out(const struct execution *execution, CUstream stream,
                     const struct plan_memory *memory, struct error *err);

/* Frees the memory, unless it is small enough to keep for the next call. */
void staging_end(void);
