/*
 * Finds NVRTC or nvJitLink. CUDA 12's and 13's have the same interface, so a build uses either:
 * PyTorch's packages may be the only ones on the machine.
 */
#pragma once

#include <stdbool.h>

#include "base/error.h"

struct cuda_library {
    const char *stem;         /* as in libSTEM.so.MAJOR */
    const char *wheel_folder; /* under nvidia/, in the wheels of CUDA 12 */
    int preferred_major;
    /* Looks up the functions. If it returns false, the library is closed and the search goes on. */
    bool (*take)(void *handle, int major);
};

/*
 * For each major version, tries the folders of $OVD_CUDA_PATH and then the loader's own. The
 * library stays loaded. `title` names it in the error, which says how to install it.
 */
int cuda_library_load(const struct cuda_library *library, const char *title, struct error *err);
