// The pipeline that keeps STAGES - 1 steps of a tile's operands on their way into shared memory.
#pragma once

#include "copy.cuh"

class Feed
{
  public:
    // The copies of one step are spread over this many parts of an earlier step.
    static constexpr int PARTS = 3;

    __device__ Feed(const Operand &a, const Operand &b, unsigned shared)
        : a(a), b(b), shared(shared)
    {
    }

    // Fills all stages but one. Nobody may still be reading them.
    __device__ void start(const Tile &tile)
    {
        // cp.async can leave out the end of a chunk, but not its start.
        bool ragged = TERMS_START_EARLY && tile.skipped_terms;

        a_strip = strip_of(a, tile, tile.row, tile.rows);
        b_strip = strip_of(b, tile, tile.column, tile.columns);
        terms = tile.terms;
        stage = 0;
        oldest_is_wide = ragged;
        a_copier.aim(a, a_strip, ragged);
        b_copier.aim(b, b_strip, ragged);
        if (ragged) {
            copy_by_elements(tile.skipped_terms);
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
            a_copier.copy(a, thread, shared + stage, terms, part, PARTS);
            b_copier.copy(b, thread, shared + stage + A_BYTES, terms, part, PARTS);
        } else if (part == 0 && terms > 0) {
            copy_by_elements(0);
        }
        if (part == PARTS - 1)
            end_step();
    }

    // Until the oldest step on its way, which is in that stage, is ready for every thread.
    __device__ void wait(Thread thread, unsigned oldest)
    {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        if (FP8 && ALIGNED && !oldest_is_wide)
            widen_stage(thread, oldest);
        oldest_is_wide = false;
        __syncthreads();
    }

    // Until nobody is writing or reading any stage.
    __device__ static void drain()
    {
        asm volatile("cp.async.wait_group 0;" ::: "memory");
        __syncthreads();
    }

  private:
    const Operand a, b;
    const unsigned shared;
    Strip a_strip, b_strip;
    ChunkCopier<TILE_M, A_DEEP> a_copier;
    ChunkCopier<TILE_N, B_DEEP> b_copier;
    int terms;      // still to copy
    unsigned stage; // the next to fill, in bytes
    bool oldest_is_wide;

    __device__ static Strip strip_of(const Operand &operand, const Tile &tile, int row, int rows)
    {
        return {operand.data + tile.group * operand.group + row * operand.wide +
                    tile.first_term * operand.deep,
                rows};
    }

    __device__ void copy_by_elements(int skipped_terms)
    {
        copy_elements<TILE_M, A_DEEP>(a, a_strip, shared + stage, skipped_terms, terms);
        copy_elements<TILE_N, B_DEEP>(b, b_strip, shared + stage + A_BYTES, skipped_terms, terms);
        a_strip.corner += STEP * a.deep;
        b_strip.corner += STEP * b.deep;
    }

    __device__ void end_step()
    {
        asm volatile("cp.async.commit_group;" ::: "memory");
        terms -= STEP;
        stage = next_stage(stage);
    }
};
