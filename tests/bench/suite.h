/* What the kernel benchmark times for one op. */
#pragma once

#include "tests/bench/sample.h"

struct suite {
    const struct op *op;
    const char *const *shapes[BACKEND_COUNT]; /* NULL-ended */
    int rest_ms;
    /* Fills *sample from one of `shapes`, or from the like on the command line. */
    void (*make)(const char *shape, struct sample *sample);
};

extern const struct suite suite_rms_norm, suite_rms_norm_backward, suite_grouped_gemm,
    suite_prenorm_gemm;
