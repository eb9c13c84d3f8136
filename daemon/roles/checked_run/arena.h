/*
 * Allocates and lays out the memory of a checked run. Every tensor, and the workspace, lies in a
 * buffer of its own, with room for a guard at each end. In a trial, each such buffer also has its
 * own range of addresses, far from any other. Each output has a second buffer, for the reference's
 * result.
 *
 * If that does not fit, each large tensor becomes an alias (alias.h). An input's data then repeat,
 * and its buffer holds them once. An output's buffer is a window, which holds one slice of the
 * output.
 */
#pragma once

#include "daemon/roles/checked_run/alias.h"
#include "daemon/roles/checked_run/check_request.h"
#include "daemon/roles/checked_run/slicing.h"

#define ARENA_ALIGN_BYTES 256
#define ARENA_LINE_BYTES 128
#define ARENA_GUARD_BYTES (128 << 10)
/* The guard of a tensor that lies at one end of its memory. Other cases put that side to the test.
 */
#define ARENA_SHORT_GUARD_BYTES (2 << 10)

/* Buffer i is operand i's, and buffer BUFFER_EXPECTED + i is for the reference's output i. */
enum { BUFFER_WORKSPACE = OVD_MAX_OPERANDS, BUFFER_EXPECTED };

/* The memory behind an arena. It starts as zeros, and may serve one arena after another. */
struct arena_memory {
    struct alias buffers[DIGEST_MAX_REGIONS];
    struct alias before[OVD_MAX_OPERANDS];
    struct alias block; /* for all that has no range of its own */
    uint64_t sink_bytes;
    uint64_t half_free_bytes; /* half of what the device had free when this was allocated */
};

struct arena {
    struct regions buffers;
    enum placement placements[BUFFER_EXPECTED];
    const struct alias *aliases;    /* by buffer */
    void *before[OVD_MAX_OPERANDS]; /* the starting values of each updated output */
    const struct alias *before_aliases;
    uint8_t *flags[OVD_MAX_OPERANDS]; /* by output: a flag for each row that differs */
    char *reference_workspace;
    struct region neighbour_memory;

    bool is_aliased;
    struct slicing slicing;
};

/*
 * Lays the arena out in `memory`, which is replaced if it will not do. ERR_LIMIT if it does not
 * fit. Only a trial gets aliases, since only generated data can be made to repeat.
 */
int arena_open(struct arena *arena, struct arena_memory *memory, const struct execution *execution,
               bool for_trial, struct error *err);

void arena_memory_free(struct arena_memory *memory, const struct primitives *device);
