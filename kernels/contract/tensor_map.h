/* A plan's TMA descriptors: checking one, and encoding it for a launch. */
#pragma once

#include "base/error.h"
#include "ovd_override.h"

/* Takes any bytes. The rules that depend on the dtype and the address are left to the driver. */
int tensor_map_check(const struct ovd_tensor_map *map, int operand_count, struct error *err);

#if OVD_HAVE_CUDA
#include "kernels/launch/cuda_driver.h"

/* Of a map that has passed the check. `dtype` and `address` are its operand's. */
CUresult tensor_map_encode(const struct ovd_tensor_map *map, int dtype, void *address,
                           CUtensorMap *encoded);
#endif
