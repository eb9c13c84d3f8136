/* What is appended to compiled kernels: their registers, local memory and parameters. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "daemon/children/signature.h"
#include "daemon/registry/cubin.h"

enum { FOOTPRINT_CALLS_PRINTF = 1, FOOTPRINT_CALLS_ASSERT = 2 };

/* Host code has only `calls`. */
struct footprint {
    /* These figures are per thread, for the kernel that uses the most local memory. */
    char kernel[64];
    uint32_t registers, stack_bytes, spill_bytes;
    uint32_t spills; /* enum spills: prebuilt code may show that it spills, but not how much */
    uint32_t includes_printf; /* they are those of code that calls printf, which adds to them */
    uint32_t calls;           /* FOOTPRINT_CALLS_ bits */
    uint32_t delayed_offset;  /* where the code has a copy whose warps are delayed, or 0 */
    struct signature signatures[OVD_MAX_LAUNCHES]; /* of the variant's launches, in order */
};

/* All but the signatures. `log` is that of ptxas, if it ran. */
struct footprint footprint_measure(const struct cubin *cubin, const char *log);

struct footprint footprint_of_host_code(const char *code, size_t size);

/* Returns a sealed memfd with the code and then the footprint, or a negative code. */
int footprint_attach(const char *code, size_t size, const struct footprint *footprint,
                     struct error *err);

/* False if the file does not end in a valid footprint. */
bool footprint_read(int code_fd, struct footprint *footprint);

/* Whether its stack frame or its spills are over a policy's limit. If so, fills *failure. */
bool footprint_exceeds(const struct footprint *footprint, uint64_t max_local_bytes,
                       struct failure *failure);

/* If a kernel that calls printf has been found too slow, adds that likely cause to the detail. */
void footprint_blame_printf(const struct footprint *footprint, struct failure *failure);
