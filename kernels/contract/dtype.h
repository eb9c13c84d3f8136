/* Element types: their names, and conversion to float on the CPU. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "ovd_override.h"

/* A set of dtypes is a mask of these bits. */
#define DTYPE_BIT(dtype) (1U << (dtype))
#define DTYPE_FLOATS (DTYPE_BIT(OVD_F32) | DTYPE_BIT(OVD_F16) | DTYPE_BIT(OVD_BF16))
#define DTYPE_SET_TEXT_BYTES 64

bool dtype_valid(int dtype);
const char *dtype_name(int dtype);

/* Ignores case and takes PyTorch's spellings. 0 if the name is unknown. */
int dtype_parse(const char *name);

/* Writes a set as a list, such as "f32, f16". Returns `out`. */
char *dtype_format_set(unsigned set, char out[DTYPE_SET_TEXT_BYTES]);

/* The largest relative error, in the 2-norm, that a right kernel may show. */
double dtype_tolerance(int dtype);

/* An absolute error that is always allowed: values this small have lost their precision. */
double dtype_floor(int dtype);

/* One unit in the last place of 1. */
double dtype_step(int dtype);

/* The largest finite value. */
double dtype_max(int dtype);

/* Loads `count` elements of one of DTYPE_FLOATS, from element `first` in steps of `stride`. */
void dtype_load(int dtype, const void *data, int64_t first, int64_t stride, int64_t count,
                float *values);
