/* Element types: their names, and conversion to float on the CPU. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "ovd_override.h"

bool dtype_valid(int dtype);
const char *dtype_name(int dtype);

/* Ignores case and takes PyTorch's spellings. 0 if the name is unknown. */
int dtype_parse(const char *name);

/* The largest relative error, in the 2-norm, that a right kernel may show. */
double dtype_tolerance(int dtype);

/* An absolute error that is always allowed: values this small have lost their precision. */
double dtype_floor(int dtype);

/* The largest finite value. */
double dtype_max(int dtype);

/* `count` elements, from element `first` in steps of `stride`. */
void dtype_load(int dtype, const void *data, int64_t first, int64_t stride, int64_t count,
                float *values);
