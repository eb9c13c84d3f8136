#include "kernels/contract/dtype.h"

#include <assert.h>
#include <float.h>
#include <strings.h>

#include "base/array.h"
#include "base/text.h"
#include "ovd_half.h"

static const struct dtype_facts {
    const char *names[4];               /* ovd's own name comes first */
    double tolerance, floor, max, step; /* not for i32 */
} DTYPES[] = {
    /* The floors are set by subnormals: GPUs may flush f32's to zero, and f16's are 2^-24 apart. */
    [OVD_F32] = {{"f32", "float32", "float", "fp32"}, 1e-5, FLT_MIN, FLT_MAX, FLT_EPSILON},
    [OVD_F16] = {{"f16", "float16", "half", "fp16"}, 1e-3, 0x1p-24, 65504, 0x1p-10},
    [OVD_BF16] = {{"bf16", "bfloat16"}, 4e-3, FLT_MIN, 0x1.fep127, 0x1p-7},
    [OVD_I32] = {{"i32", "int32"}},
    /* This tolerance is for products of e4m3 inputs, which tensor cores add with few bits. */
    [OVD_E4M3] = {{"e4m3", "float8_e4m3fn"}, 6e-3, 0x1p-9, 448, 0x1p-3},
};

bool dtype_valid(int dtype)
{
    return dtype > 0 && dtype < (int)ARRAY_COUNT(DTYPES);
}

static const struct dtype_facts *facts(int dtype)
{
    assert(dtype_valid(dtype));
    return &DTYPES[dtype];
}

const char *dtype_name(int dtype)
{
    return facts(dtype)->names[0];
}

int dtype_parse(const char *name)
{
    static const char PREFIX[] = "torch.";

    if (strncasecmp(name, PREFIX, sizeof PREFIX - 1) == 0)
        name += sizeof PREFIX - 1;
    for (int dtype = 1; dtype_valid(dtype); dtype++) {
        for (size_t i = 0; i < ARRAY_COUNT(DTYPES->names); i++) {
            if (DTYPES[dtype].names[i] && strcasecmp(DTYPES[dtype].names[i], name) == 0)
                return dtype;
        }
    }
    return 0;
}

char *dtype_format_set(unsigned set, char out[DTYPE_SET_TEXT_BYTES])
{
    *out = '\0';
    for (int dtype = 1; dtype_valid(dtype); dtype++) {
        if (set & DTYPE_BIT(dtype))
            text_append_item(out, DTYPE_SET_TEXT_BYTES, dtype_name(dtype));
    }
    return out;
}

double dtype_tolerance(int dtype)
{
    return facts(dtype)->tolerance;
}

double dtype_floor(int dtype)
{
    return facts(dtype)->floor;
}

double dtype_step(int dtype)
{
    return facts(dtype)->step;
}

double dtype_max(int dtype)
{
    return facts(dtype)->max;
}

void dtype_load(int dtype, const void *data, int64_t first, int64_t stride, int64_t count,
                float *values)
{
    for (int64_t i = 0; i < count; i++)
        values[i] = ovd_load(dtype, data, first + i * stride);
}
