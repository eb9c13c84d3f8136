/* Encoding a plan's TMA descriptor for a launch. */
#pragma once

#include "kernels/launch/cuda_driver.h"
#include "ovd_override.h"

/* `map` must have passed tensor_map_check. `dtype` and `address` are its operand's. */
CUresult tensor_map_encode(const struct ovd_tensor_map *map, int dtype, void *address,
                           CUtensorMap *encoded);
