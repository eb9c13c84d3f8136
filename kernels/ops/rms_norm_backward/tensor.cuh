// A tensor of any float dtype and layout, read and written a pack at a time. The dtype is a value,
// and the same for all threads, so one kernel takes every mix of dtypes at the cost of a branch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/contract/portable.h"
#include "kernels/ops/rms_norm_backward/reference_sizes.h"

using i64 = long long;
using Values = float[BACKWARD_PACK];

struct Tensor {
    void *data;
    const ovd_layout &layout;
    i64 dtype; // 0 if the caller left it out

    __device__ i64 columns() const
    {
        return layout.size[layout.rank - 1];
    }

    // Elements past the end of the row read as zero.
    __device__ void load(i64 row, i64 first, Values &values) const
    {
        visit(row, first, [&](auto *at, i64 step, i64 count) {
            if (auto *whole = as_pack(at, step, count)) {
                auto pack = *whole;
                for (int i = 0; i < BACKWARD_PACK; i++)
                    values[i] = float(pack.at[i]);
            } else {
                for (int i = 0; i < BACKWARD_PACK; i++)
                    values[i] = i < count ? float(at[i * step]) : 0.0f;
            }
        });
    }

    __device__ void store(i64 row, i64 first, const Values &values) const
    {
        visit(row, first, [&](auto *at, i64 step, i64 count) {
            auto pack = convert(at, values);
            if (auto *whole = as_pack(at, step, count)) {
                *whole = pack;
            } else {
                for (int i = 0; i < BACKWARD_PACK; i++) {
                    if (i < count)
                        at[i * step] = pack.at[i];
                }
            }
        });
    }

    __device__ void store_one(i64 column, float value) const
    {
        visit(0, column, [&](auto *at, i64, i64) { *at = value; });
    }

  private:
    template <typename T> struct alignas(16) Pack {
        T at[BACKWARD_PACK];
    };

    // Null unless the pack can be read or written with 16-byte accesses.
    template <typename T> __device__ static Pack<T> *as_pack(T *at, i64 step, i64 count)
    {
        bool whole = step == 1 && count >= BACKWARD_PACK && reinterpret_cast<size_t>(at) % 16 == 0;
        return whole ? reinterpret_cast<Pack<T> *>(at) : nullptr;
    }

    template <typename T> __device__ static Pack<T> convert(const T *, const Values &values)
    {
        Pack<T> pack;
        for (int i = 0; i < BACKWARD_PACK; i++)
            pack.at[i] = T(values[i]);
        return pack;
    }

    // Calls `body` with an element's address, the step to the next, and how many the row has left.
    template <typename Body> __device__ void visit(i64 row, i64 column, Body body) const
    {
        i64 step = layout.stride[layout.rank - 1], left = columns() - column;
        i64 offset = ovd_offset(&layout, layout.rank - 1, row) + column * step;

        if (dtype == OVD_F32)
            body(static_cast<float *>(data) + offset, step, left);
        else if (dtype == OVD_F16)
            body(static_cast<__half *>(data) + offset, step, left);
        else
            body(static_cast<__nv_bfloat16 *>(data) + offset, step, left);
    }
};
