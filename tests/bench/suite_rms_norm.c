/* rms_norm is bound by memory, so its yardstick is the copy rate. */
#include "kernels/ops/rms_norm/rms_norm.h"
#include "tests/bench/suite.h"

static const char *const CUDA_SHAPES[] = {
    "m=1 n=4096",
    "m=64 n=7168",
    "m=262144 n=128",
    "m=32768 n=1024",
    "m=8192 n=4096",
    "m=32768 n=4096",
    "m=16384 n=7168",
    "m=16384 n=16384",
    "m=65536 n=896",
    "m=16384 n=2880",
    "m=8192 n=5120",
    "m=8192 n=12288",
    "m=4096 n=32768",
    "m=8192 n=4096 dtype=f16",
    "m=8192 n=4096 dtype=f32",
    "m=8192 n=4096 weight=f32",
    "m=8192 n=4096 layout=sliced",
    "m=8192 n=4096 weight_offset=yes",
    "m=8192 n=4096 round_before_weight=yes",
    "m=8192 n=4096 weight=f32 out_dtype=f32 round_before_weight=yes",
    "m=8192 n=4096 bias=bf16",
    "m=8192 n=4096 in_place=yes",
    "m=64 n=7168 residual=yes",
    "m=262144 n=128 residual=yes",
    "m=8192 n=4096 residual=yes",
    "m=8192 n=4096 residual=yes in_place=yes",
    "m=16384 n=7168 residual=yes",
    "m=1024 n=131072 residual=yes",
    "m=262144 n=100",
    "m=4096 n=65536",
    "m=2048 n=131072",
    "m=1024 n=262144",
    "m=512 n=262144 dtype=f32",
    "m=256 n=1048576",
    "m=8192 n=4099",
    "m=1 n=268435456",
    NULL,
};

static const char *const HOST_SHAPES[] = {
    "m=65536 n=128",
    "m=2048 n=4096",
    "m=2048 n=4096 dtype=f16",
    "m=2048 n=4096 dtype=f32",
    "m=2048 n=4096 residual=yes",
    "m=2048 n=4096 residual=yes in_place=yes",
    NULL,
};

static void make(const char *shape, struct sample *sample)
{
    sample_generate(sample, &rms_norm_op, shape);
}

const struct suite suite_rms_norm = {
    &rms_norm_op,
    .shapes = {[BACKEND_HOST] = HOST_SHAPES, [BACKEND_CUDA] = CUDA_SHAPES},
    .make = make,
};
