// A team's part of one row, in shared memory.
//
// With SHIFTED, a row may start and end anywhere. Global memory is still read and written in
// aligned packs, and the window moves the bytes between those and the packs that threads hold. So a
// thread has the same columns wherever the row lies, and the row gets the same bits.
#pragma once

#include "group.cuh"

// Copies are up to a tenth slower where a warp's access straddles cache lines, or lands in shared
// memory at another place within one. So they go in frames of SLACK packs: a line, or for narrow
// rows a sector.
constexpr int SLACK = !SHIFTED ? 0 : LANES >= 32 ? 8 : LANES >= 2 ? 2 : 1;

extern __shared__ __align__(128) Pack dynamic_shared[];

__device__ inline int frame_shift(const void *address)
{
    return SHIFTED ? reinterpret_cast<unsigned long long>(address) & (SLACK * sizeof(Pack) - 1) : 0;
}

__device__ inline unsigned shared_address(const void *pointer)
{
    return unsigned(__cvta_generic_to_shared(pointer));
}

// Ends a batch of fetches.
__device__ inline void commit_fetches()
{
    asm volatile("cp.async.commit_group;");
}

// Waits for all of the team's batches but the last PENDING.
template <int PENDING> __device__ inline void await_fetches()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    team_sync();
}

// Whether the pack in which a row ends may reach past the tensor's end.
__device__ inline bool is_near_end(unsigned row, unsigned m)
{
    return SHIFTED && m - row <= unsigned((VALUES - 1LL + N) / N);
}

template <int TYPE> struct Window {
    static constexpr int WIDTH = Group<TYPE>::PACKS;
    static constexpr int STEPS = HELD * WIDTH;
    static constexpr int PACKS = LANES * STEPS + SLACK; // as window_bytes() in cut.h

    Pack *packs;

    // Starts to copy `columns` elements, and zeros after them. Nothing past them is read. Up to 14
    // bytes before them are, which lie in the same allocation since that starts on a boundary.
    // There is no cache hint: for some cuts ptxas 13.0 makes an illegal instruction of one.
    __device__ void fetch(const char *from, int columns, bool near_end, const Seat &seat) const
    {
        int shift = frame_shift(from);
        int end = columns ? shift + columns * BYTES<TYPE> : 0;
        // compute-sanitizer counts a cp.async of part of a pack as a read of all of it.
        int tail = near_end && end % 16 ? end % 16 : -1;

#pragma unroll
        for (int i = 0; i < STEPS + SHIFTED; i++) {
            int start = seat.pack(i) * sizeof(Pack);
            int bytes = SHIFTED ? min(max(end - start, 0), 16) : start < end ? 16 : 0;
            if (SHIFTED && bytes == tail)
                continue;
            if (i == STEPS ? seat.lane < SLACK : i > 0 || start + 16 > shift)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                                 shared_address(packs + seat.pack(i))),
                             "l"(from - shift + start), "r"(bytes)
                             : "memory");
        }
#pragma unroll 1
        for (int at = end - tail + 2 * seat.lane; tail > 0 && at < end - tail + 16; at += 2 * LANES)
            reinterpret_cast<short *>(packs)[at / 2] =
                at < end ? *reinterpret_cast<const short *>(from - shift + at) : 0;
    }

    // The thread's `i`th group of what was fetched from `from`.
    __device__ Group<TYPE> get(const char *from, const Seat &seat, int i) const
    {
        int shift = frame_shift(from);
        Group<TYPE> group;

        for (int k = 0; k < WIDTH; k++)
            group.packs[k] = read(shift / 16 + seat.pack(i) * WIDTH + k, shift % 16);
        return group;
    }

    __device__ void put(const Group<TYPE> &group, const Seat &seat, int i) const
    {
        for (int k = 0; k < WIDTH; k++)
            packs[seat.pack(i) * WIDTH + k] = group.packs[k];
    }

    // Writes the first `columns` elements that the team has put, and not a byte beside them.
    __device__ void flush(char *to, int columns, const Seat &seat) const
    {
        constexpr int EDGE = PACK_VALUES<TYPE>;
        int head = SHIFTED ? min(-shift_of(to) & 15, columns * BYTES<TYPE>) : 0;
        int whole = (columns * BYTES<TYPE> - head) / sizeof(Pack);

#pragma unroll
        for (int i = 0; i < STEPS + SHIFTED; i++) {
            int pack = seat.pack(i) - frame_shift(to + head) / 16;
            if (pack >= 0 && pack < whole)
                store(reinterpret_cast<Pack *>(to + head) + pack, read(pack, head));
        }
        for (int i = seat.lane; SHIFTED && i < 2 * EDGE; i += LANES) {
            int column = i < EDGE ? i : head / BYTES<TYPE> + (whole - 1) * EDGE + i;
            if (column < (i < EDGE ? head / BYTES<TYPE> : columns))
                copy_element(to, column);
        }
    }

  private:
    __device__ Pack read(int pack, int shift) const
    {
        return SHIFTED ? straddle(packs[pack], packs[pack + 1], shift) : packs[pack];
    }

    __device__ void copy_element(char *to, int column) const
    {
        if constexpr (TYPE == OVD_F32)
            reinterpret_cast<unsigned *>(to)[column] = reinterpret_cast<unsigned *>(packs)[column];
        else
            reinterpret_cast<short *>(to)[column] = reinterpret_cast<short *>(packs)[column];
    }
};
