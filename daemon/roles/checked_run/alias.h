/*
 * An alias is a long range of addresses backed by little memory: most of it is the same pages,
 * mapped again and again. It lets a trial give a kernel the offsets of a tensor that is too large
 * to allocate.
 */
#pragma once

#include "daemon/roles/backend/primitives.h"

/*
 * A struct of zeros means no alias. A periodic one has all four sizes. A window has `tail` bytes of
 * its own and a `reach`, and plain memory has only a `tail`.
 */
struct alias {
    uint64_t head, period, repeats, tail;
    char *whole;         /* the head, the period `repeats` times, and the tail */
    struct region own;   /* each byte of its own memory, once and in order */
    struct region taken; /* the reserved range that has `own` */
    uint64_t reach;      /* of a window; see alias_open_window */
};

/* The least memory that alias_shape_periodic can work with. */
#define ALIAS_MIN_BYTES (10 * PAGE_BYTES)

/*
 * Chooses the sizes of an alias for an input: `bytes` of addresses on at most `most` bytes of
 * memory, where most < bytes. The period divides no power of two and, if possible, none of the
 * operand's strides. So a kernel whose offset wraps, or which drops an index, reads different data.
 */
struct alias alias_shape_periodic(const struct ovd_operand *operand, uint64_t bytes, uint64_t most);
/* Maps an alias whose sizes came from alias_shape_periodic. */
bool alias_open_periodic(const struct primitives *device, struct alias *alias);

/*
 * Maps a window, which is for an output. It has at least `reach` bytes on each side that all map to
 * `sink`, whose contents are never read. A tensor of up to `reach` bytes can then be placed with
 * any part of it in the window.
 */
bool alias_open_window(const struct primitives *device, struct alias *alias, struct pages sink);

bool alias_open_plain(const struct primitives *device, struct alias *alias);

/* The memory that it takes, without a window's sink. */
uint64_t alias_own_bytes(const struct alias *alias);

/* The addresses that `whole` spans. */
uint64_t alias_whole_bytes(const struct alias *alias);

/* Also accepts an alias that was never opened, or that failed to open. */
void alias_close(const struct primitives *device, struct alias *alias);
