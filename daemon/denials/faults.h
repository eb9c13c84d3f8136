/* Fault reports: the shape classes that a user may not lease, until an operator clears them. */
#pragma once

#include "daemon/denials/generation.h"
#include "daemon/store/store.h"

struct faults {
    struct store *store;
    struct generation *generation; /* bumped whenever a report comes or goes */
    unsigned count;
    struct table by_code; /* reports' ids, by a hash of the user and the fault_scope */
};

/* What a report holds for, whichever variant the code is built as. */
struct fault_scope {
    const char *code_hash, *device_model, *class_keys;
};

/* For one whose store has just been opened. */
void faults_init(struct faults *faults, struct generation *generation);

/*
 * The report for this class id, or else for its scope. One that has no scope yet is given this.
 * The caller frees it with frame_free. NULL if there is none.
 */
Ovd__Fault *faults_find(struct faults *faults, uid_t uid, const char *class_id,
                        struct fault_scope scope);

/* Gives it its id. A user's first report of a class stays, and later ones are dropped. */
void faults_add(struct faults *faults, Ovd__Fault fault);

/* `id` must be that of a report in the store. */
void faults_remove(struct faults *faults, const char *id);
