// Reads the FP8 scales for one thread's accumulators from a pipeline stage.
#pragma once

#include "scales.cuh"

class ScaleFragment
{
  public:
    __device__ explicit ScaleFragment(const Pipeline &pipeline) : scales(pipeline.scales())
    {
    }

    // Call this for each of the warpgroup's subtiles in turn, ideally while its wgmma runs.
    __device__ void read(int subtile, bool is_first)
    {
        const float *row = scales + TILE_N + subtile * SUBTILE_LINES +
                           threadIdx.x % WARPGROUP_THREADS / 32 * 16 + threadIdx.x % 32 / 4;
        float common = SCALE_EACH_COLUMN ? 1 : *scales;

        rows[0] = row[0] * common;
        rows[1] = row[8] * common;
#pragma unroll
        for (int i = 0; SCALE_EACH_COLUMN && is_first && i < KEPT_RUNS; i++)
            kept[i] = read_run(i);
    }

    __device__ float of(int index) const
    {
        if (!SCALE_EACH_COLUMN)
            return rows[index / 2 % 2];

        float4 run = index / 8 < KEPT_RUNS ? kept[index / 8] : read_run(index / 8);
        float columns[] = {run.x, run.y, run.z, run.w};
        return rows[index / 2 % 2] * columns[index / 4 % 2 * 2 + index % 2];
    }

  private:
    // The scales of this many runs of 16 columns stay in registers. The rest are read again for
    // each subtile, which takes shared memory bandwidth from the tensor cores.
    static constexpr int KEPT_RUNS = 3;

    const float *const scales;
    float4 kept[KEPT_RUNS];
    float rows[2];

    __device__ float4 read_run(int index) const
    {
        return reinterpret_cast<const float4 *>(scales)[4 * index + threadIdx.x % 4];
    }
};
