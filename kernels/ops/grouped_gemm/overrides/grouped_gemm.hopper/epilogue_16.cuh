// The epilogue for bf16 and f16. A warpgroup rounds a finished tile into spare registers, and
// stores it one epilogue tile at a time while the tensor cores work on the next tile.
#pragma once

#include "epilogue_tile.cuh"

// Epilogue tiles before this index are stored at once, and the rest wait in registers. Four fit,
// which is half of an f32 tile. Without TMA, addresses need those registers, so no f32 tile waits.
constexpr int FIRST_HELD = OUT_BYTES == 2 ? 0 : TMA_STORE ? EPI_TILES - 4 : EPI_TILES;

// Registers cannot be indexed at run time, so each epilogue tile has its own branch. The empty asm
// keeps the compiler from merging the branches, which would move the data to local memory.
template <int FIRST, int END, typename Get>
__device__ inline void write_epi_tile(int index, Get get_epi_tile, char *buffer)
{
    if constexpr (FIRST < END) {
        if (index != FIRST)
            return write_epi_tile<FIRST + 1, END>(index, get_epi_tile, buffer);
        write_to_shared_transposed(get_epi_tile(FIRST), buffer);
        asm volatile("" ::"n"(FIRST));
    }
}

class Epilogue
{
  public:
    __device__ Epilogue(const Output &out, char (&buffers)[2][SUBTILE_BYTES], int warpgroup)
        : out(out), buffers(buffers), warpgroup(warpgroup)
    {
    }

    __device__ void take(const Tile &finished, const Accumulators &acc)
    {
        flush();
        tile = own_part(finished);
        written = 0;
#pragma unroll
        for (int i = FIRST_HELD; i < EPI_TILES; i++)
            held[i] = convert_epi_tile(acc, i);
#pragma unroll 1
        while (written < FIRST_HELD && has_more()) {
            write_epi_tile<0, FIRST_HELD>(
                written, [&](int i) { return convert_epi_tile(acc, i); }, buffers[current]);
            send();
        }
    }

    // Call this at each step of the next tile. All blocks finish tiles at about the same time, so
    // the stores are spread over the steps: in a burst they would hold up the loads.
    __device__ void proceed(const Tile &next, int step, int steps)
    {
        constexpr int STEPS_TO_FETCH = 4, LONGEST_PAUSE = 8;

        if (step == max(steps - STEPS_TO_FETCH, 0)) {
#pragma unroll
            for (int i = 0; i < PREFETCH_AHEAD; i++)
                prefetch_epi_tile(out, own_part(next), i);
        }
        if (FIRST_HELD < EPI_TILES &&
            step >= (written - FIRST_HELD) * min(steps / 4, LONGEST_PAUSE) && has_more())
            write_held();
    }

    __device__ void finish()
    {
        flush();
        await_stores();
    }

  private:
    // Prefetching further ahead than this crowds L2.
    static constexpr int PREFETCH_AHEAD = 2;

    const Output &out;
    char (&buffers)[2][SUBTILE_BYTES];
    const int warpgroup;
    EpiTile held[EPI_TILES];
    Tile tile = {};
    int written = 0, current = 0;

    __device__ Tile own_part(Tile whole) const
    {
        whole.column += warpgroup * WARPGROUP_COLUMNS;
        return whole;
    }

    __device__ bool has_more() const
    {
        return written * EPI_TILE_M < tile.rows;
    }

    __device__ void write_held()
    {
        write_epi_tile<FIRST_HELD, EPI_TILES>(
            written, [&](int i) { return held[i]; }, buffers[current]);
        send();
    }

    __device__ void flush()
    {
#pragma unroll 1
        while (FIRST_HELD < EPI_TILES && has_more())
            write_held();
    }

    // After the barrier, the current buffer is complete and the other one is free.
    __device__ void send()
    {
        prefetch_epi_tile(out, tile, written + PREFETCH_AHEAD);
        if (TMA_STORE) {
            fence_async_proxy();
            await_stores();
        }
        warpgroup_sync(warpgroup);
        store_epi_tile(out, tile, written, buffers[current]);
        written++;
        current ^= 1;
    }
};
