/*
 * A long range of addresses on little memory: most of it is the same pages, mapped again and again.
 * A kernel then meets the offsets of a large tensor in a trial that has no room for one.
 */
#pragma once

#include "daemon/roles/backend/primitives.h"

/* All sizes are multiples of PAGE_BYTES. The first four are the shape, and all zeros means none. */
struct alias {
    uint64_t head, period, repeats, tail;
    char *whole;         /* the head, the period `repeats` times, and the tail */
    struct region own;   /* each of its bytes that nothing else shares, once and in order */
    struct region taken; /* the addresses to give back */
};

/* The least memory that alias_shape_periodic can work with. */
#define ALIAS_MIN_BYTES (10 * PAGE_BYTES)

/*
 * For data that is only read: `bytes` of addresses on at most `most` of memory, which must be less.
 * The period divides no power of two and, if possible, no stride of the operand, so that an offset
 * that wraps or an index that is lost finds other data.
 */
struct alias alias_shape_periodic(const struct ovd_operand *operand, uint64_t bytes, uint64_t most);
bool alias_open_periodic(const struct instruments *kit, struct alias *alias);

/*
 * For an output: `window` bytes of its own, with the sink's pages for at least `reach` on each
 * side. A tensor of up to `reach` bytes can then be placed with any part of it in the window.
 */
bool alias_open_window(const struct instruments *kit, struct alias *alias, uint64_t window,
                       uint64_t reach, struct pages sink);

/* Accepts one that was never opened. */
void alias_close(const struct instruments *kit, struct alias *alias);
