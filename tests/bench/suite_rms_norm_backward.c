/* rms_norm_backward is bound by memory, so its yardstick is the copy rate. */
#include "kernels/ops/rms_norm_backward/rms_norm_backward.h"
#include "tests/bench/suite.h"

static const char *const CUDA_SHAPES[] = {
    "m=64 n=7168",
    "m=262144 n=128",
    "m=32768 n=1024",
    "m=16384 n=2880",
    "m=8192 n=4096",
    "m=32768 n=4096",
    "m=16384 n=7168",
    "m=8192 n=16384",
    "m=8192 n=4096 dtype=f16",
    "m=8192 n=4096 dtype=f32",
    "m=8192 n=4096 weight=f32 dy_dtype=f32",
    "m=8192 n=4096 weight=none",
    "m=8192 n=4096 layout=sliced",
    "m=8192 n=4096 dresidual=yes",
    "m=8192 n=4096 dbias=bf16",
    "m=262144 n=100",
    "m=8192 n=4099",
    "m=2048 n=65536",
    "m=512 n=262144",
    NULL,
};

static const char *const HOST_SHAPES[] = {"m=16384 n=128", "m=512 n=4096", NULL};

static void make(const char *shape, struct sample *sample)
{
    sample_generate(sample, &rms_norm_backward_op, shape);
}

const struct suite suite_rms_norm_backward = {
    &rms_norm_backward_op,
    .shapes = {[BACKEND_HOST] = HOST_SHAPES, [BACKEND_CUDA] = CUDA_SHAPES},
    .make = make,
};
