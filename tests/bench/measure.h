/* What both benchmarks need. */
#pragma once

#include <stddef.h>

/* Sorts `values`, and gives the one that `fraction` of them lie below. */
double measure_quantile(double *values, size_t count, double fraction);

/* A benchmark that cannot go on has nothing to report. Exits with status 1. */
_Noreturn void measure_fail(const char *message);
