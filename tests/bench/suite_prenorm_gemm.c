/* With so few columns prenorm_gemm is bound by memory, so its yardstick is the copy rate. */
#include "kernels/ops/prenorm_gemm/prenorm_gemm.h"
#include "tests/bench/suite.h"

static const char *const CUDA_SHAPES[] = {
    "m=1 k=7168",        "m=13 k=7168",        "m=137 k=28672",
    "m=512 k=16384",     "m=1500 k=28672",     "m=4096 k=7168",
    "m=8192 k=28672",    "m=32768 k=2048",     "m=4096 k=7168 layout=sliced",
    "m=4096 k=7168 n=8", "m=4096 k=7168 n=80", NULL,
};

static const char *const HOST_SHAPES[] = {"m=13 k=7168", "m=137 k=28672", NULL};

static void make(const char *shape, struct sample *sample)
{
    sample_generate(sample, &prenorm_gemm_op, shape);
}

const struct suite suite_prenorm_gemm = {
    &prenorm_gemm_op,
    .shapes = {[BACKEND_HOST] = HOST_SHAPES, [BACKEND_CUDA] = CUDA_SHAPES},
    .make = make,
};
