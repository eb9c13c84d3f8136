#pragma once

#include "daemon/roles/backend/primitives.h"
#include "kernels/launch/cuda_driver.h"

/* Before instruments_cuda is used. Its work goes on the stream that plans are launched on. */
int cuda_instruments_open(CUdevice device, CUstream stream, struct error *err);
