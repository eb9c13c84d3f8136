/* The primitives of a checked run, on a GPU. */
#pragma once

#include "daemon/roles/backend/primitives.h"
#include "kernels/launch/cuda_driver.h"

extern const struct primitives cuda_primitives;

/* Call this before using cuda_primitives. `stream` is the one that plans are launched on. */
int cuda_primitives_open(CUdevice device, CUstream stream, struct error *err);
