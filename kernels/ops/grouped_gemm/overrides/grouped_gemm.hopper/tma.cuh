// TMA loads and stores between a tensor and shared memory.
//
// A box must stop at its group's last line, which a tensor map made on the host cannot know. So in
// the planner's maps, a line's address is the sum of three coordinates:
//
//   clip   steps by a line, and has size CLIP_LINES. A box starts so near its end that the
//          unwanted lines are out of bounds, where TMA reads zeros and writes nothing
//   end    also steps by a line, and is where the wanted lines end
//   back   is always CLIP_LINES. Its stride wraps the 64-bit sum, to go back that many lines
//
// So no tensor map is ever rewritten on the device. An origin before the tensor cannot replace
// `back`, because TMA faults unless the origin is mapped memory.
#pragma once

#include "config.cuh"

template <int LINES> struct Box {
    const ovd_encoded_map *map;
    int start, clip, end, group;

    // `lines` is how many the group has from `line` on. It may be negative, or more than LINES.
    __device__ Box(const ovd_encoded_map *map, int group, int line, int lines, int start)
        : map(map), start(start), clip(CLIP_LINES - max(min(lines, LINES), 0)),
          end(line + (CLIP_LINES - clip)), group(group)
    {
    }
};

// The box of out for an epilogue tile, starting at `column` within the tile.
__device__ inline Box<EPI_TILE_M> epi_tile_box(const ovd_encoded_map *map, const Tile &tile,
                                               int epi_tile, int column)
{
    int above = epi_tile * EPI_TILE_M;

    return {map, GROUPING == GROUPED_M ? 0 : tile.group, tile.row + above, tile.rows - above,
            tile.column + column};
}

#define BOX_OPERANDS(box) \
    "l"(box.map), "r"(box.start), "r"(box.clip), "r"(box.end), "r"(box.group), "r"(CLIP_LINES)
#define BOX "[%0, {%1, %2, %3, %4, %5}]"
#define LOAD "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define STORE "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
#define ADD "cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group"

// Data that is not kept is evicted from L2 first. evict_last is not used: it would gain about 1% at
// most, and its lines would crowd out those of later kernels.
__device__ inline u64 cache_policy(bool keep)
{
    u64 policy;

    if (keep)
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

__device__ inline void prefetch_map(const ovd_encoded_map *map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

template <int LINES> __device__ inline void prefetch(const Box<LINES> &box)
{
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global " BOX ";" ::BOX_OPERANDS(box));
}

template <int LINES>
__device__ inline void load(const Box<LINES> &subtile, unsigned to, unsigned barrier, u64 policy)
{
    asm volatile(LOAD ".L2::cache_hint [%6], " BOX ", [%7], %8;" ::BOX_OPERANDS(subtile), "r"(to),
                 "r"(barrier), "l"(policy)
                 : "memory");
}

// Writes to the same offset in every block of the cluster, and signals each block's barrier.
template <int LINES>
__device__ inline void load_multicast(const Box<LINES> &subtile, unsigned to, unsigned barrier,
                                      u64 policy)
{
    constexpr unsigned short ALL_BLOCKS = (1 << CLUSTER) - 1;

    if (CLUSTER == 1)
        return load(subtile, to, barrier, policy);
    asm volatile(LOAD ".multicast::cluster.L2::cache_hint [%6], " BOX
                      ", [%7], %8, %9;" ::BOX_OPERANDS(subtile),
                 "r"(to), "r"(barrier), "h"(ALL_BLOCKS), "l"(policy)
                 : "memory");
}

// With ACCUMULATE each element gets exactly one addition, so the result is still repeatable.
template <int LINES> __device__ inline void store(const Box<LINES> &box, unsigned from)
{
    if (ACCUMULATE)
        asm volatile(ADD " " BOX ", [%6];" ::BOX_OPERANDS(box), "r"(from) : "memory");
    else
        asm volatile(STORE " " BOX ", [%6];" ::BOX_OPERANDS(box), "r"(from) : "memory");
}

__device__ inline void commit_stores()
{
    asm volatile("cp.async.bulk.commit_group;");
}

// Waits until this thread's stores, except the last PENDING, have read their shared memory.
template <int PENDING = 0> __device__ inline void await_stores()
{
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
__device__ inline void fence_async_proxy()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
