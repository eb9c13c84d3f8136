/* Device memory for one execution: its workspace, and copies of operands in host memory. */
#pragma once

#include "daemon/roles/backend/backend.h"
#include "kernels/launch/cuda_driver.h"

/* Fills *memory, and returns once the inputs, and outputs that are updated, are on the device. */
int staging_begin(const struct execution *execution, CUstream stream, struct plan_memory *memory,
                  struct error *err);

/* Returns once the outputs are in host memory. Gaps between their elements are left alone. */
int staging_copy_out(const struct execution *execution, CUstream stream,
                     const struct plan_memory *memory, struct error *err);

/* Gives back the memory, unless it is small enough to keep for the next execution. */
void staging_end(void);
