/* Device memory that a descriptor keeps alive, and that any process with it can map. */
#pragma once

#include <stdint.h>

#include "kernels/launch/cuda_driver.h"

/* Rounds *bytes up to the device's granularity. The caller closes *fd. */
int cuda_vmm_create(CUdevice device, uint64_t *bytes, int *fd, struct error *err);

/* Maps the whole allocation, readable and writable by `device`. The caller keeps `fd`. */
int cuda_vmm_map(CUdevice device, int fd, uint64_t bytes, CUdeviceptr *address, struct error *err);
void cuda_vmm_unmap(CUdeviceptr address, uint64_t bytes);
