/* Reads a cubin, the ELF file of machine code for one architecture. Its bytes are not trusted. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* The stack size that some compilers record for a kernel that recurses. */
#define CUBIN_UNBOUNDED_STACK UINT32_MAX

#define CUBIN_MAX_PARAMETERS 64

enum spills { SPILLS_NONE, SPILLS_SOME, SPILLS_UNKNOWN };

struct cubin {
    const char *data; /* borrowed */
    size_t size;
    int sm;
    bool specific; /* as in sm_90a: no other GPU runs it */
    bool old;      /* has the older ABI, whose compilers may not record spills */
};

struct cubin_kernel {
    const char *name; /* within the cubin's data */
    unsigned registers, stack_bytes;
    enum spills spills;
    bool parameters_known;    /* false if they are recorded in a way that is not understood */
    unsigned parameter_count; /* may exceed CUBIN_MAX_PARAMETERS */
    unsigned parameter_bytes[CUBIN_MAX_PARAMETERS];
};

bool cubin_is_elf(const char *data, size_t size);

/* Fails with ERR_INVALID, and a message for the caller to put after a file name. */
int cubin_open(struct cubin *cubin, const char *data, size_t size, struct error *err);

/* Start with *cursor at 0. False when there are no more kernels. */
bool cubin_next_kernel(const struct cubin *cubin, size_t *cursor, struct cubin_kernel *kernel);

/* Whether the code calls a function that the driver supplies, such as "vprintf". */
bool cubin_imports(const struct cubin *cubin, const char *function);
