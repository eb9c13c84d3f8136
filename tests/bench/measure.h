/* Quantiles and failure, shared by the benchmarks. */
#pragma once

#include <stddef.h>

/* Sorts `values`, and returns the one that `fraction` of them lie below. */
double measure_quantile(double *values, size_t count, double fraction);

/* Prints the message, and exits with status 1. */
_Noreturn void measure_fail(const char *message);
