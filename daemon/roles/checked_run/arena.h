/*
 * Allocates and lays out the memory of a checked run. Every tensor, and the workspace, lies in a
 * buffer of its own with a guard at each end. Each output has a second buffer, for the reference's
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

/* Buffer i is operand i's, and buffer BUFFER_EXPECTED + i is for the reference's output i. */
enum { BUFFER_WORKSPACE = OVD_MAX_OPERANDS, BUFFER_EXPECTED };

struct arena {
    struct regions buffers;
    struct alias aliases[DIGEST_MAX_REGIONS]; /* by buffer */
    void *before[OVD_MAX_OPERANDS];           /* the starting values of each updated output */
    struct alias before_aliases[OVD_MAX_OPERANDS];
    uint8_t *flags[OVD_MAX_OPERANDS]; /* by output: a flag for each row that differs */
    char *reference_workspace;
    struct region neighbour_memory;

    bool is_aliased;
    struct slicing slicing;
    uint64_t operand_bytes;
    struct region block; /* one allocation for everything but the aliases */
};

/*
 * ERR_LIMIT if it does not fit. `may_alias` is only for generated data, which can be made to
 * repeat. Call arena_close even after a failure.
 */
int arena_open(struct arena *arena, const struct execution *execution,
               const struct check_request *request, bool may_alias, struct error *err);
void arena_close(struct arena *arena, const struct primitives *device);
