/*
 * Fault reports. One is made when a client crashes while it holds a lease. It keeps that user from
 * leasing that shape class until an operator clears it.
 */
#pragma once

#include "daemon/denials/generation.h"
#include "daemon/store/store.h"

struct faults {
    struct store *store;
    struct generation *generation; /* bumped whenever a report is added or removed */
    unsigned count;
    struct table by_code; /* maps a hash of the user and the fault_scope to a report's id */
};

/* What a report covers, in terms that stay the same when the code is rebuilt as a new variant. */
struct fault_scope {
    const char *code_hash, *device_model, *class_keys;
};

/* Counts and indexes the reports in faults->store, which must be open. */
void faults_init(struct faults *faults, struct generation *generation);

/*
 * Finds the user's report by `class_id`, or else by `scope`, or gives NULL. A report that was
 * stored without a scope gets this one. The caller frees the result with frame_free.
 */
Ovd__Fault *faults_find(struct faults *faults, uid_t uid, const char *class_id,
                        struct fault_scope scope);

/* Gives a report its id and stores it, unless the user has one for that class or scope. */
void faults_add(struct faults *faults, Ovd__Fault fault);

/* `id` must be that of a report in the store. */
void faults_remove(struct faults *faults, const char *id);
