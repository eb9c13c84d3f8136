// rms_norm for any sizes, strides and alignment. A block takes one part of one row, and reads it
// twice. When a row has several parts, a first launch leaves each part's sum in the workspace. A
// thread writes an element only after its last read of it, so outputs may be in place.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/contract/portable.h"

namespace
{

using i64 = long long;

// A thread takes this many adjacent elements at a time, whatever the layout. So a tensor and its
// contiguous copy are summed in the same order, and give the same bits.
constexpr int PACK = 8;

template <typename T> struct alignas(16) Pack {
    T at[PACK];
};

template <typename T> struct Row {
    T *start;
    i64 step;

    __device__ bool whole_pack(i64 first, i64 end) const
    {
        return step == 1 && first + PACK <= end && reinterpret_cast<size_t>(start) % 16 == 0;
    }

    // Elements past `end` read as zero.
    __device__ void load(i64 first, i64 end, float (&values)[PACK]) const
    {
        if (whole_pack(first, end)) {
            Pack<T> pack = *reinterpret_cast<const Pack<T> *>(start + first);
            for (int i = 0; i < PACK; i++)
                values[i] = float(pack.at[i]);
        } else {
            for (int i = 0; i < PACK; i++)
                values[i] = first + i < end ? float(start[(first + i) * step]) : 0.0f;
        }
    }

    __device__ void store(i64 first, i64 end, const float (&values)[PACK]) const
    {
        Pack<T> pack;
        for (int i = 0; i < PACK; i++)
            pack.at[i] = T(values[i]);
        if (whole_pack(first, end)) {
            *reinterpret_cast<Pack<T> *>(start + first) = pack;
        } else {
            for (int i = 0; i < PACK; i++) {
                if (first + i < end)
                    start[(first + i) * step] = pack.at[i];
            }
        }
    }
};

template <typename T> __device__ Row<T> row_of(void *data, const ovd_layout &layout, i64 row)
{
    return {static_cast<T *>(data) + ovd_offset(&layout, layout.rank - 1, row),
            layout.stride[layout.rank - 1]};
}

// What a call adds, for one row: a residual before the norm, and a bias after it. Any may be null.
template <typename T> struct RowAddends {
    Row<T> residual, residual_out, bias;
    Row<float> wide_bias;

    __device__ void add_residual(i64 first, i64 end, float (&values)[PACK]) const
    {
        if (!residual.start)
            return;
        float others[PACK];
        residual.load(first, end, others);
        for (int i = 0; i < PACK; i++)
            values[i] = float(T(values[i] + others[i]));
    }

    __device__ void keep_sum(i64 first, i64 end, const float (&values)[PACK]) const
    {
        if (residual_out.start)
            residual_out.store(first, end, values);
    }

    __device__ void add_bias(i64 first, i64 end, float (&values)[PACK]) const
    {
        float others[PACK];
        if (wide_bias.start)
            wide_bias.load(first, end, others);
        else if (bias.start)
            bias.load(first, end, others);
        else
            return;
        // __fadd_rn is never fused with the product before it. A plain addition might be fused on
        // one path and not on another, which would change the bits.
        for (int i = 0; i < PACK; i++)
            values[i] = __fadd_rn(values[i], others[i]);
    }
};

struct Addends {
    void *bias, *residual, *residual_out;
    const ovd_layout &bs, &ins, &outs;
    i64 bias_dtype;

    template <typename T> __device__ RowAddends<T> row(i64 number) const
    {
        RowAddends<T> addends{};
        if (residual) {
            addends.residual = row_of<T>(residual, ins, number);
            addends.residual_out = row_of<T>(residual_out, outs, number);
        }
        if (bias_dtype == OVD_F32)
            addends.wide_bias = {static_cast<float *>(bias), bs.stride[0]};
        else
            addends.bias = {static_cast<T *>(bias), bs.stride[0]};
        return addends;
    }
};

// Replaces Addends and RowAddends in the kernels for plain calls, so those pay nothing for them.
struct NoAddends {
    template <typename T> __device__ NoAddends row(i64) const
    {
        return {};
    }
    __device__ void add_residual(i64, i64, float (&)[PACK]) const
    {
    }
    __device__ void keep_sum(i64, i64, const float (&)[PACK]) const
    {
    }
    __device__ void add_bias(i64, i64, float (&)[PACK]) const
    {
    }
};

// Every thread gets the same total, added in a fixed order.
__device__ double block_sum(double value)
{
    __shared__ double warps[32];

    for (int distance = 16; distance; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    if (threadIdx.x % 32 == 0)
        warps[threadIdx.x / 32] = value;
    __syncthreads();
    double total = 0;
    for (unsigned i = 0; i < blockDim.x / 32; i++)
        total += warps[i];
    __syncthreads();
    return total;
}

struct Part {
    i64 row, begin, end;
};

__device__ Part part_of(i64 item, i64 parts, i64 part_size, i64 n)
{
    i64 begin = item % parts * part_size;
    return {item / parts, begin, min(begin + part_size, n)};
}

template <typename T, typename A>
__device__ double sum_squares(Row<T> x, const A &addends, Part part)
{
    double sum = 0;
    for (i64 i = part.begin + threadIdx.x * PACK; i < part.end; i += blockDim.x * PACK) {
        float values[PACK], squares = 0;
        x.load(i, part.end, values);
        addends.add_residual(i, part.end, values);
        for (float value : values)
            squares = fmaf(value, value, squares);
        sum += squares;
    }
    return block_sum(sum);
}

template <typename T, typename W, typename Y, typename A>
__device__ void scale_part(Row<T> x, Row<W> weight, Row<Y> y, const A &addends, Part part,
                           float scale, float offset, bool rounds)
{
    // Adding +0 would change the sign of a weight of -0. Adding -0 changes nothing.
    offset = offset != 0 ? offset : -0.0f;
    for (i64 i = part.begin + threadIdx.x * PACK; i < part.end; i += blockDim.x * PACK) {
        float values[PACK], weights[PACK];
        x.load(i, part.end, values);
        addends.add_residual(i, part.end, values);
        addends.keep_sum(i, part.end, values);
        if (weight.start)
            weight.load(i, part.end, weights);
        for (int j = 0; j < PACK; j++) {
            float value = values[j] * scale;
            if (rounds)
                value = float(T(value));
            values[j] = value * (weight.start ? weights[j] + offset : 1.0f);
        }
        addends.add_bias(i, part.end, values);
        y.store(i, part.end, values);
    }
}

// Calls `body` with a value of the element type.
template <typename Body> __device__ void with_type(i64 dtype, Body body)
{
    if (dtype == OVD_F32)
        body(float());
    else if (dtype == OVD_F16)
        body(__half());
    else
        body(__nv_bfloat16());
}

// The same for an operand that is f32 if it is not of type T.
template <typename T, typename Body> __device__ void with_type_or_float(i64 dtype, Body body)
{
    if (dtype == OVD_F32)
        body(float());
    else
        body(T());
}

#define PARAMETERS(LAYOUT)                                                                      \
    void *x, LAYOUT xs, void *weight, LAYOUT ws, void *y, LAYOUT ys, float *rstd, LAYOUT rs,    \
        i64 dtype, i64 weight_dtype, float eps, i64 out_dtype, float offset, i64 rounds, i64 m, \
        i64 parts, i64 part_size, double *sums
#define ARGUMENTS                                                                               \
    x, xs, weight, ws, y, ys, rstd, rs, dtype, weight_dtype, eps, out_dtype, offset, rounds, m, \
        parts, part_size, sums

template <typename A>
__device__ __forceinline__ void sum_parts(PARAMETERS(const ovd_layout &), const A &addends)
{
    for (i64 item = blockIdx.x; item < m * parts; item += gridDim.x) {
        Part part = part_of(item, parts, part_size, xs.size[xs.rank - 1]);
        with_type(dtype, [&](auto type) {
            using T = decltype(type);
            double sum =
                sum_squares(row_of<T>(x, xs, part.row), addends.template row<T>(part.row), part);
            if (threadIdx.x == 0)
                sums[item] = sum;
        });
    }
}

template <typename A>
__device__ __forceinline__ void scale_parts(PARAMETERS(const ovd_layout &), const A &addends)
{
    i64 n = xs.size[xs.rank - 1];

    for (i64 item = blockIdx.x; item < m * parts; item += gridDim.x) {
        Part part = part_of(item, parts, part_size, n);
        with_type(dtype, [&](auto type) {
            using T = decltype(type);
            Row<T> from = row_of<T>(x, xs, part.row);
            auto added = addends.template row<T>(part.row);
            double sum = 0;

            for (i64 i = threadIdx.x; parts > 1 && i < parts; i += blockDim.x)
                sum += sums[part.row * parts + i];
            sum = parts > 1 ? block_sum(sum) : sum_squares(from, added, part);

            float scale = float(rsqrt(sum / double(n) + eps));
            with_type_or_float<T>(weight_dtype, [&](auto weight_type) {
                using W = decltype(weight_type);
                Row<W> factors{static_cast<W *>(weight), ws.stride[0]};

                with_type_or_float<T>(out_dtype, [&](auto out_type) {
                    scale_part(from, factors, row_of<decltype(out_type)>(y, ys, part.row), added,
                               part, scale, offset, rounds != 0);
                });
            });
            if (rstd && part.begin == 0 && threadIdx.x == 0)
                rstd[ovd_offset(&rs, rs.rank, part.row)] = scale;
        });
    }
}

} // namespace

// __grid_constant__ lets a layout be indexed where it lies, with no copy in local memory.
#define LAYOUT const __grid_constant__ ovd_layout
#define ADDEND_PARAMETERS                                                               \
    void *bias, LAYOUT bs, void *residual, LAYOUT ins, void *residual_out, LAYOUT outs, \
        i64 bias_dtype
#define KERNEL extern "C" __global__ void __launch_bounds__(256)

KERNEL rms_norm_sum_parts(PARAMETERS(LAYOUT))
{
    sum_parts(ARGUMENTS, NoAddends());
}

KERNEL rms_norm_scale(PARAMETERS(LAYOUT))
{
    scale_parts(ARGUMENTS, NoAddends());
}

KERNEL rms_norm_add_sum_parts(PARAMETERS(LAYOUT), ADDEND_PARAMETERS)
{
    sum_parts(ARGUMENTS, Addends{bias, residual, residual_out, bs, ins, outs, bias_dtype});
}

// Left to choose, the compiler fits four blocks on a multiprocessor by spilling.
extern "C" __global__ void __launch_bounds__(256, 2)
    rms_norm_add_scale(PARAMETERS(LAYOUT), ADDEND_PARAMETERS)
{
    scale_parts(ARGUMENTS, Addends{bias, residual, residual_out, bs, ins, outs, bias_dtype});
}
