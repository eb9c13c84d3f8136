/*
 * Fault reports. One is made when a client crashes, hangs or gets wrong results while it holds a
 * lease. It keeps that user from leasing that shape class until it is cleared. hang_reports.h and
 * mismatch_reports.h have the rules for the last two.
 */
#pragma once

#include "daemon/denials/generation.h"
#include "daemon/store/store.h"

struct faults {
    struct store *store;
    struct generation *generation;              /* bumped whenever a report is added or removed */
    unsigned count, hang_count, mismatch_count; /* of the reports in force */
    unsigned stored;                            /* those too that have cleared themselves */
    struct table by_code; /* maps a hash of the user and the fault_scope to a report's id */
};

/* What a report covers, in terms that stay the same when the code is rebuilt as a new variant. */
struct fault_scope {
    const char *code_hash, *device_model, *class_keys;
};

/* Counts and indexes the reports in faults->store, which must be open. */
void faults_init(struct faults *faults, struct generation *generation);

/*
 * Finds the user's report by `class_id`, or else by `scope`, or gives NULL. It need not be in
 * force. A report that was stored without a scope gets this one. The caller frees it with
 * frame_free.
 */
Ovd__Fault *faults_find(struct faults *faults, uid_t uid, const char *class_id,
                        struct fault_scope scope);

/* The same, for the user, class and scope of a report that is yet to be stored. */
Ovd__Fault *faults_find_earlier(struct faults *faults, const Ovd__Fault *fault);

/* False for a report that has cleared itself, and is kept only to count repeats. */
bool faults_is_in_force(const Ovd__Fault *fault);

/* As store_next, but gives only reports in force. */
Ovd__Fault *faults_next(struct faults *faults, const char *prefix, const char *after);

/* Stores a report of a crash, unless the user has one for that class or scope. */
void faults_add_crash(struct faults *faults, Ovd__Fault fault);

/* Gives a report its id, stores it in place of `earlier`, which may be NULL, and logs it. */
void faults_add(struct faults *faults, Ovd__Fault fault, const Ovd__Fault *earlier);

/*
 * Ends a report in force, and logs `how`, such as "cleared". `kept` is NULL, or what to store in
 * its place, which must not be in force.
 */
void faults_end(struct faults *faults, const Ovd__Fault *fault, const Ovd__Fault *kept,
                const char *how);
