// A RowBuffer stages one segment of a row in shared memory.
//
// With MISALIGNED, a row may start and end at any address. Global memory is still accessed in
// aligned packs, and the buffer shifts the bytes to and from the packs that threads hold. So a
// thread has the same columns at any alignment, and results do not depend on the row's address.
#pragma once

#include "fragment.cuh"

// Copies are up to 10% slower if a warp's access straddles cache lines, or has different offsets
// within a line in global and shared memory. So they are aligned to PAD_PACKS packs: a cache line,
// or for narrow rows a sector. Buffers have that much padding.
constexpr int PAD_PACKS = !MISALIGNED ? 0 : ROW_THREADS >= 32 ? 8 : ROW_THREADS >= 2 ? 2 : 1;

extern __shared__ __align__(128) Pack dynamic_shared[];

__device__ inline int pad_offset(const void *address)
{
    return MISALIGNED
               ? reinterpret_cast<unsigned long long>(address) & (PAD_PACKS * sizeof(Pack) - 1)
               : 0;
}

__device__ inline unsigned shared_address(const void *pointer)
{
    return unsigned(__cvta_generic_to_shared(pointer));
}

// Closes a cp.async group.
__device__ inline void commit_fetches()
{
    asm volatile("cp.async.commit_group;");
}

// Waits for all of the row threads' cp.async groups except the last PENDING.
template <int PENDING> __device__ inline void await_fetches()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    row_threads_sync();
}

// Whether the pack in which a row ends may reach past the tensor's end.
__device__ inline bool is_near_end(unsigned row, unsigned m)
{
    return MISALIGNED && m - row <= unsigned((VALUES - 1LL + N) / N);
}

template <int TYPE> struct RowBuffer {
    static constexpr int WIDTH = Fragment<TYPE>::PACKS;
    static constexpr int STEPS = THREAD_PACKS * WIDTH;
    static constexpr int PACKS = ROW_THREADS * STEPS + PAD_PACKS; // see row_buffer_bytes()

    Pack *packs;

    // Starts to copy `columns` elements, and zero-fills after them. Nothing past them is read. Up
    // to 14 bytes before them are, which is safe because allocations start on a 16-byte boundary.
    // There is no cache hint, since ptxas 13.0 makes an illegal instruction of it in some variants.
    __device__ void fetch(const char *from, int columns, bool near_end,
                          const ThreadMap &thread_map) const
    {
        int shift = pad_offset(from);
        int end = columns ? shift + columns * BYTES<TYPE> : 0;
        // compute-sanitizer counts a cp.async of part of a pack as a read of all of it.
        int tail = near_end && end % 16 ? end % 16 : -1;

#pragma unroll
        for (int i = 0; i < STEPS + MISALIGNED; i++) {
            int start = thread_map.pack(i) * sizeof(Pack);
            int bytes = MISALIGNED ? min(max(end - start, 0), 16) : start < end ? 16 : 0;
            if (MISALIGNED && bytes == tail)
                continue;
            if (i == STEPS ? thread_map.row_thread < PAD_PACKS : i > 0 || start + 16 > shift)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                                 shared_address(packs + thread_map.pack(i))),
                             "l"(from - shift + start), "r"(bytes)
                             : "memory");
        }
#pragma unroll 1
        for (int at = end - tail + 2 * thread_map.row_thread; tail > 0 && at < end - tail + 16;
             at += 2 * ROW_THREADS)
            reinterpret_cast<short *>(packs)[at / 2] =
                at < end ? *reinterpret_cast<const short *>(from - shift + at) : 0;
    }

    // The thread's `i`th fragment of the row that was fetched from `from`.
    __device__ Fragment<TYPE> get(const char *from, const ThreadMap &thread_map, int i) const
    {
        int shift = pad_offset(from);
        Fragment<TYPE> fragment;

        for (int k = 0; k < WIDTH; k++)
            fragment.packs[k] = read(shift / 16 + thread_map.pack(i) * WIDTH + k, shift % 16);
        return fragment;
    }

    __device__ void put(const Fragment<TYPE> &fragment, const ThreadMap &thread_map, int i) const
    {
        for (int k = 0; k < WIDTH; k++)
            packs[thread_map.pack(i) * WIDTH + k] = fragment.packs[k];
    }

    // Writes the first `columns` elements that were put() to global memory, and no other byte.
    __device__ void flush(char *to, int columns, const ThreadMap &thread_map) const
    {
        constexpr int EDGE = PACK_VALUES<TYPE>;
        int head = MISALIGNED ? min(-misalignment(to) & 15, columns * BYTES<TYPE>) : 0;
        int whole = (columns * BYTES<TYPE> - head) / sizeof(Pack);

#pragma unroll
        for (int i = 0; i < STEPS + MISALIGNED; i++) {
            int pack = thread_map.pack(i) - pad_offset(to + head) / 16;
            if (pack >= 0 && pack < whole)
                store(reinterpret_cast<Pack *>(to + head) + pack, read(pack, head));
        }
        for (int i = thread_map.row_thread; MISALIGNED && i < 2 * EDGE; i += ROW_THREADS) {
            int column = i < EDGE ? i : head / BYTES<TYPE> + (whole - 1) * EDGE + i;
            if (column < (i < EDGE ? head / BYTES<TYPE> : columns))
                copy_element(to, column);
        }
    }

  private:
    __device__ Pack read(int pack, int shift) const
    {
        return MISALIGNED ? funnel_shift(packs[pack], packs[pack + 1], shift) : packs[pack];
    }

    __device__ void copy_element(char *to, int column) const
    {
        if constexpr (TYPE == OVD_F32)
            reinterpret_cast<unsigned *>(to)[column] = reinterpret_cast<unsigned *>(packs)[column];
        else
            reinterpret_cast<short *>(to)[column] = reinterpret_cast<short *>(packs)[column];
    }
};
