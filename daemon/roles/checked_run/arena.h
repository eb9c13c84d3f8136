/*
 * The memory of an exam. Every tensor and the workspace lie in a field: a region that has a guard
 * at each end. Each output has a twin field, for the reference to fill.
 *
 * Where there is no room for that, each large tensor is an alias. An input's data then repeat, and
 * its field holds them once. An output's field is a window, which holds one slice of it.
 */
#pragma once

#include "daemon/roles/checked_run/alias.h"
#include "daemon/roles/checked_run/checked_run.h"
#include "daemon/roles/checked_run/slicing.h"

#define ARENA_ALIGN_BYTES 256
#define ARENA_LINE_BYTES 128
#define ARENA_GUARD_BYTES (128 << 10)

/* Fields 0 and up are the operands'. */
enum { FIELD_WORKSPACE = OVD_MAX_OPERANDS, FIELD_TWINS };

struct arena {
    struct regions fields;
    struct alias aliases[DIGEST_MAX_REGIONS]; /* by field */
    void *before[OVD_MAX_OPERANDS];           /* what an output that is updated starts as */
    struct alias before_aliases[OVD_MAX_OPERANDS];
    uint8_t *flags[OVD_MAX_OPERANDS]; /* for each row of an output */
    char *reference_workspace;
    struct region pasture;

    bool is_aliased;
    struct slicing slicing;
    uint64_t operand_bytes;
    struct region block; /* all that is no alias */
};

/* ERR_LIMIT if it does not fit. Only generated data can be aliased. Close it in any case. */
int arena_open(struct arena *arena, const struct execution *execution, bool may_alias,
               struct error *err);
void arena_close(struct arena *arena, const struct instruments *kit);
