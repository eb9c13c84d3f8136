/*
 * The parameters that a compiled CUDA kernel declares. The driver copies as many bytes of each
 * argument as the kernel declares, so it would launch a plan that passes something else.
 */
#pragma once

#include "daemon/common/failure.h"
#include "kernels/contract/op.h"

/* One more than a plan can pass, so that the first parameter too many can be named. */
#define SIGNATURE_MAX_PARAMETERS (OVD_MAX_SLOTS + 1)

/* A struct can stand for anything of its size, so it counts as PARAMETER_ANY. */
enum parameter_kind {
    PARAMETER_ANY,
    PARAMETER_POINTER,
    PARAMETER_INTEGER,
    PARAMETER_FLOAT,
    PARAMETER_POINTER_OR_INTEGER, /* PTX does not always tell these apart */
    PARAMETER_KIND_COUNT
};

struct parameter {
    char name[32]; /* empty if it is not known */
    uint32_t bytes;
    uint32_t kind; /* enum parameter_kind */
};

enum signature_state {
    SIGNATURE_UNKNOWN, /* as for host code */
    SIGNATURE_KNOWN,
    SIGNATURE_NO_KERNEL,
};

struct signature {
    uint32_t state; /* enum signature_state */
    uint32_t count; /* may exceed SIGNATURE_MAX_PARAMETERS */
    struct parameter parameters[SIGNATURE_MAX_PARAMETERS];
};

/* For a signature that another process wrote. */
bool signature_is_valid(const struct signature *signature);

/*
 * Whether a checked plan launches a kernel that the code lacks, or passes a kernel anything but its
 * parameters. If so, fills *failure. There is a signature for each launch of the plan's variant.
 */
bool signature_refuses(const struct signature signatures[OVD_MAX_LAUNCHES],
                       const struct ovd_plan *plan, const struct op *op, struct failure *failure);
