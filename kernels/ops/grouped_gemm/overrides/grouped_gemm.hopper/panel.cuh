// Moves panels between a tensor and shared memory, with TMA.
//
// A panel must stop at its group's last line, which a descriptor made on the host cannot know. So
// in the planner's maps, a line's address is the sum of three coordinates:
//
//   fence   steps by a line, and has FENCE_LINES of them. A box starts so near its end that the
//           unwanted lines fall outside, where TMA reads zeros and writes nothing
//   end     steps by a line too, and is where the wanted lines end
//   back    is always FENCE_LINES. Its stride wraps the 64-bit sum, to go back that many lines
//
// So no descriptor ever changes. An origin before the tensor cannot take the place of `back`: TMA
// faults unless the origin is mapped.
#pragma once

#include "config.cuh"

template <int LINES> struct Box {
    const ovd_encoded_map *map;
    int start, fence, end, group;

    // `lines` is how many are left in the group from `line` on: any number.
    __device__ Box(const ovd_encoded_map *map, int group, int line, int lines, int start)
        : map(map), start(start), fence(FENCE_LINES - max(min(lines, LINES), 0)),
          end(line + (FENCE_LINES - fence)), group(group)
    {
    }
};

// Of out, from that column of the tile on.
__device__ inline Box<SLAB_ROWS> slab_box(const ovd_encoded_map *map, const Tile &tile, int slab,
                                          int column)
{
    int above = slab * SLAB_ROWS;

    return {map, DIVISION == BY_ROWS ? 0 : tile.group, tile.row + above, tile.rows - above,
            tile.column + column};
}

#define BOX_OPERANDS(box) \
    "l"(box.map), "r"(box.start), "r"(box.fence), "r"(box.end), "r"(box.group), "r"(FENCE_LINES)
#define BOX "[%0, {%1, %2, %3, %4, %5}]"
#define LOAD "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define STORE "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
#define ADD "cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group"

// What is not kept leaves L2 first. There is no evict_last: it would gain about 1% at most, and its
// lines would stay in the way of later kernels.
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
__device__ inline void load(const Box<LINES> &panel, unsigned to, unsigned barrier, u64 policy)
{
    asm volatile(LOAD ".L2::cache_hint [%6], " BOX ", [%7], %8;" ::BOX_OPERANDS(panel), "r"(to),
                 "r"(barrier), "l"(policy)
                 : "memory");
}

// To the same place in every block of the cluster, and counted on each one's barrier.
template <int LINES>
__device__ inline void load_for_all(const Box<LINES> &panel, unsigned to, unsigned barrier,
                                    u64 policy)
{
    constexpr unsigned short ALL_BLOCKS = (1 << CLUSTER) - 1;

    if (CLUSTER == 1)
        return load(panel, to, barrier, policy);
    asm volatile(LOAD ".multicast::cluster.L2::cache_hint [%6], " BOX
                      ", [%7], %8, %9;" ::BOX_OPERANDS(panel),
                 "r"(to), "r"(barrier), "h"(ALL_BLOCKS), "l"(policy)
                 : "memory");
}

// With ACCUMULATE each element gets one addition, so no order can change its bits.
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

// Until this thread's stores, but for the last PENDING, have read their shared memory.
template <int PENDING = 0> __device__ inline void await_stores()
{
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Lets TMA see what this thread has written to shared memory.
__device__ inline void show_to_tma()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
