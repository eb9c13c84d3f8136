/* Driver functions that only tests and benchmarks use, and so are not in the product's table. */
#pragma once

#include <dlfcn.h>

#include "kernels/launch/cuda_driver.h"

/* Call as EXTRA_CUDA(cuGraphLaunch)(...). It follows cuda.h's renaming to versioned symbols. */
#define EXTRA_CUDA(function) \
    ((__typeof__(function) *)dlsym(dlopen("libcuda.so.1", RTLD_NOW), EXTRA_CUDA_NAME(function)))
#define EXTRA_CUDA_NAME(expanded) #expanded
