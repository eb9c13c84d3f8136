// The scales of one thread's sums, from a stage of the ring.
#pragma once

#include "scales.cuh"

class Factors
{
  public:
    __device__ explicit Factors(const Ring &ring) : scales(ring.scales())
    {
    }

    // For each of the team's panels in turn, best while the tensor cores work on it.
    __device__ void read(int panel, bool is_first)
    {
        const float *row = scales + TILE_COLUMNS + panel * PANEL_LINES +
                           threadIdx.x % TEAM_THREADS / 32 * 16 + threadIdx.x % 32 / 4;
        float common = SCALE_EACH_COLUMN ? 1 : *scales;

        rows[0] = row[0] * common;
        rows[1] = row[8] * common;
#pragma unroll
        for (int i = 0; SCALE_EACH_COLUMN && is_first && i < KEPT_RUNS; i++)
            kept[i] = read_run(i);
    }

    __device__ float of(int sum) const
    {
        if (!SCALE_EACH_COLUMN)
            return rows[sum / 2 % 2];

        float4 run = sum / 8 < KEPT_RUNS ? kept[sum / 8] : read_run(sum / 8);
        float columns[] = {run.x, run.y, run.z, run.w};
        return rows[sum / 2 % 2] * columns[sum / 4 % 2 * 2 + sum % 2];
    }

  private:
    // The runs of 16 columns whose scales there are registers for. The others are read for each
    // panel, which takes shared memory's time from the tensor cores.
    static constexpr int KEPT_RUNS = 3;

    const float *const scales;
    float4 kept[KEPT_RUNS];
    float rows[2];

    __device__ float4 read_run(int index) const
    {
        return reinterpret_cast<const float4 *>(scales)[4 * index + threadIdx.x % 4];
    }
};
