/* Where a call runs, and for whom: all that a policy can match besides the call's shape. */
#pragma once

#include <sys/types.h>

#include "kernels/contract/backend.h"

struct origin {
    enum backend backend;
    const char *arch;           /* "sm_90", or the CPU's as uname -m prints it */
    const char *device, *model; /* NULL where there is no real device */
    unsigned device_number;
    uid_t user;
};
