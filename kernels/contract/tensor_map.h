/* Checks the tensor maps (Hopper's TMA descriptors) in a plan, without calling CUDA. */
#pragma once

#include "base/error.h"
#include "ovd_override.h"

#define TENSOR_MAP_LEAST_SWIZZLE_BYTES 32
#define TENSOR_MAP_LEAST_PROMOTION_BYTES 64

/* Accepts untrusted bytes. Rules that depend on the dtype or the address are left to the driver. */
int tensor_map_check(const struct ovd_tensor_map *map, int operand_count, struct error *err);

/*
 * The driver's number for a swizzle or an L2 promotion: 0 for none, then 1 to 3 as `bytes` doubles
 * from `least`. -1 for any other size.
 */
int tensor_map_span_code(int bytes, int least);
