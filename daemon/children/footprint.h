/* The registers and local memory that compiled kernels use, which are appended to their code. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "daemon/common/failure.h"
#include "daemon/registry/cubin.h"

/* Per thread, for the kernel that uses the most local memory. All zeros for host code. */
struct footprint {
    char kernel[64];
    uint32_t registers, stack_bytes, spill_bytes;
    uint32_t spills; /* enum spills: prebuilt code may show that it spills, but not how much */
};

/* `log` is that of ptxas, if it ran. */
struct footprint footprint_measure(const struct cubin *cubin, const char *log);

/* Returns a sealed memfd with the code and then the footprint, or a negative code. */
int footprint_attach(const char *code, size_t size, const struct footprint *footprint,
                     struct error *err);

/* False if the file does not end in a valid footprint. */
bool footprint_read(int code_fd, struct footprint *footprint);

/* Whether its stack frame or its spills are over a policy's limit. If so, fills *failure. */
bool footprint_exceeds(const struct footprint *footprint, uint64_t max_local_bytes,
                       struct failure *failure);
