/* The activity table: each shape class that the daemon has met, and what served its calls. */
#pragma once

#include "base/lru_table.h"
#include "daemon/registry/registry.h"
#include "daemon/store/store.h"
#include "kernels/contract/shape.h"

/* Past this many, the least recently seen is forgotten. */
#define ACTIVITY_MAX_ROWS 4096
#define ACTIVITY_MAX_OVERRIDES 32

/* Past this many guards, new ones are counted together under ACTIVITY_OTHER_GUARDS. */
#define ACTIVITY_MAX_GUARDS 1024
#define ACTIVITY_OTHER_GUARDS "(other)"

struct activity_totals {
    uint64_t calls, overridden, leased, declined;
    double kernel_us;
};

/* The calls of one op, those of forgotten rows included. */
struct activity_op {
    const char *name;
    struct activity_totals totals;
};

/* An override that has served a class, or has been chosen for it. */
struct activity_override {
    char name[OVERRIDE_NAME_BYTES];
    uint64_t calls;
    int64_t seen;
};

struct activity_row {
    struct lru_item item;
    char id[STORE_ID_BYTES];
    struct shape class, example;
    struct activity_totals totals;
    struct activity_op *op; /* NULL until the row's first use */
    struct activity_override *overrides;
    size_t override_count;
    int64_t seen;
    uint64_t first_lease_ns; /* when a lease was first asked for; 0 if none has been */
    char served_by[OVERRIDE_NAME_BYTES], reason[32];
    char class_id[STORE_ID_BYTES]; /* of the proof of `served_by`; empty for the reference */
    const char *pending; /* the background work on it, or NULL; set just before a listing */
};

/* The classes are kept in the store across restarts. Their counts are not. */
struct activity {
    struct store *store;
    struct lru_table rows;   /* in the order in which they were last seen */
    struct activity_op *ops; /* those of op_table, and then the guards in the order of first use */
    size_t op_count;
};

/* What to record: some calls, or with `calls` at 0, only a decision. */
struct activity_usage {
    const char *served_by, *reason, *class_id;
    uint64_t calls;
    bool in_client; /* leased, or declined if there is no class_id */
    double kernel_us;
    bool isolated; /* with in_client: a guard's calls in the client's own worker, so not leased */
};

/* Loads the classes. The struct must be zeroed, but for a store that has just been opened. */
void activity_init(struct activity *activity);

/* Frees what it holds, but not its store. */
void activity_clear(struct activity *activity);

/* Both take a shape that has a class, and give its row. Only the first may give NULL. */
struct activity_row *activity_find(struct activity *activity, const struct shape *shape);
struct activity_row *activity_record(struct activity *activity, const struct shape *shape,
                                     const struct activity_usage *usage);

/* Steps through the rows, the most recently seen first, from NULL to NULL. */
struct activity_row *activity_next(const struct activity *activity, const struct activity_row *row);

/* Whether some row is of the op with this name. */
bool activity_has_op(const struct activity *activity, const char *name);

/* NULL if that override has not served the row's class. */
struct activity_override *activity_find_override(const struct activity_row *row, const char *name);

/* Makes a new class known, as the least recently seen. False if there is no room. */
bool activity_add(struct activity *activity, const struct shape *shape);

/* Parses a stored or imported shape. A native op's keys may be left out. */
int activity_parse(const Ovd__KnownShape *known, struct shape *shape, struct error *err);

/*
 * Describes every row, the most recently seen first. Speedups come from `proofs`, which may be
 * NULL. The message points into the rows, and needs activity_free_list.
 */
Ovd__Activity activity_list(const struct activity *activity, struct store *proofs);
void activity_free_list(Ovd__Activity *list);
