// The cp.async pipeline, which keeps STAGES - 1 steps of a tile's operands in flight.
#pragma once

#include "copy.cuh"

class Prefetcher
{
  public:
    // One step's copies are issued in this many parts, between the mmas of an earlier step.
    static constexpr int PARTS = 3;

    __device__ Prefetcher(const Operand &a, const Operand &b, unsigned shared)
        : a(a), b(b), shared(shared)
    {
    }

    // Starts to fill all stages but one. No thread may still be reading them.
    __device__ void start(const Tile &tile)
    {
        // cp.async can zero-fill the end of a chunk, but not its start.
        bool masks_first_step = K_STARTS_EARLY && tile.skipped_k;

        a_source = operand_tile(a, tile, tile.row, tile.rows);
        b_source = operand_tile(b, tile, tile.column, tile.columns);
        k_count = tile.k_count;
        stage = 0;
        oldest_is_widened = masks_first_step;
        a_copier.init(a, a_source, masks_first_step);
        b_copier.init(b, b_source, masks_first_step);
        if (masks_first_step) {
            copy_by_elements(tile.skipped_k);
            end_step();
        }
#pragma unroll 1
        while (stage != LAST_STAGE) {
            Thread thread;
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                copy_part(thread, part);
        }
    }

    __device__ void copy_part(Thread thread, int part)
    {
        if (ALIGNED) {
            a_copier.copy(a, thread, shared + stage, k_count, part, PARTS);
            b_copier.copy(b, thread, shared + stage + A_BYTES, k_count, part, PARTS);
        } else if (part == 0 && k_count > 0) {
            copy_by_elements(0);
        }
        if (part == PARTS - 1)
            end_step();
    }

    // Waits until the oldest step in flight, in the stage `oldest`, is ready for every thread.
    __device__ void wait(Thread thread, unsigned oldest)
    {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        if (FP8 && ALIGNED && !oldest_is_widened)
            widen_stage(thread, oldest);
        oldest_is_widened = false;
        __syncthreads();
    }

    // Waits until no thread is writing or reading any stage.
    __device__ static void drain()
    {
        asm volatile("cp.async.wait_group 0;" ::: "memory");
        __syncthreads();
    }

  private:
    const Operand a, b;
    const unsigned shared;
    OperandTile a_source, b_source;
    ChunkCopier<TILE_M, A_K_MAJOR> a_copier;
    ChunkCopier<TILE_N, B_K_MAJOR> b_copier;
    int k_count;    // how much of k is still to copy
    unsigned stage; // the byte offset of the next to fill
    bool oldest_is_widened;

    __device__ static OperandTile operand_tile(const Operand &operand, const Tile &tile, int row,
                                               int rows)
    {
        return {operand.data + tile.group * operand.group + row * operand.mn_stride +
                    tile.k_start * operand.k_stride,
                rows};
    }

    __device__ void copy_by_elements(int skipped_k)
    {
        copy_elements<TILE_M, A_K_MAJOR>(a, a_source, shared + stage, skipped_k, k_count);
        copy_elements<TILE_N, B_K_MAJOR>(b, b_source, shared + stage + A_BYTES, skipped_k, k_count);
        a_source.origin += TILE_K * a.k_stride;
        b_source.origin += TILE_K * b.k_stride;
    }

    __device__ void end_step()
    {
        asm volatile("cp.async.commit_group;" ::: "memory");
        k_count -= TILE_K;
        stage = next_stage(stage);
    }
};
