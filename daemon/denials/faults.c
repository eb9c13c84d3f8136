#include "daemon/denials/faults.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "daemon/common/digest.h"
#include "daemon/common/event.h"
#include "kernels/contract/shape.h"
#include "proto/frame.h"

/* Stored reports are found by these ids: to change how they are made is to change the format. */
static void make_id(uid_t uid, const char *class_id, char id[STORE_ID_BYTES])
{
    char user[16];

    snprintf(user, sizeof user, "%u", uid);
    digest_texts((const char *[]){user, class_id, NULL}, id, STORE_ID_BYTES);
}

static void make_key(uid_t uid, struct fault_scope scope, char key[STORE_ID_BYTES])
{
    char user[16];

    snprintf(user, sizeof user, "%u", uid);
    digest_texts(
        (const char *[]){user, scope.code_hash, scope.device_model, scope.class_keys, NULL}, key,
        STORE_ID_BYTES);
}

static struct fault_scope scope_of(const Ovd__Fault *fault)
{
    return (struct fault_scope){fault->code_hash, fault->device_model, fault->class_keys};
}

/* The id of the report that has this scope, or NULL. No two have the same. */
static const char *find_by_scope(const struct faults *faults, uid_t uid, struct fault_scope scope)
{
    char key[STORE_ID_BYTES];

    make_key(uid, scope, key);
    const struct record *record = table_find(faults->by_code.list, key);
    return record ? (const char *)record->packed : NULL;
}

static void index_scope(struct faults *faults, const Ovd__Fault *fault)
{
    char key[STORE_ID_BYTES];

    if (!*fault->code_hash)
        return;
    make_key(fault->uid, scope_of(fault), key);
    free(table_put(&faults->by_code,
                   record_new(key, (const uint8_t *)fault->id, strlen(fault->id) + 1)));
}

static void set_scope(struct faults *faults, Ovd__Fault fault, struct fault_scope scope)
{
    fault.code_hash = (char *)scope.code_hash;
    fault.device_model = (char *)scope.device_model;
    fault.class_keys = (char *)scope.class_keys;
    store_put(faults->store, fault.id, &fault.base, true);
    index_scope(faults, &fault);
}

bool faults_is_in_force(const Ovd__Fault *fault)
{
    if (fault->mismatch)
        return !fault->mismatch->last_cleared;
    return !fault->hang || fault->hang->provisional || !fault->hang->last_cleared;
}

/* `change` is 1 or -1. */
static void count(struct faults *faults, const Ovd__Fault *fault, int change)
{
    faults->stored += (unsigned)change;
    if (faults_is_in_force(fault)) {
        faults->count += (unsigned)change;
        faults->hang_count += fault->hang ? (unsigned)change : 0;
        faults->mismatch_count += fault->mismatch ? (unsigned)change : 0;
    }
}

void faults_init(struct faults *faults, struct generation *generation)
{
    char after[STORE_ID_BYTES] = "";

    faults->generation = generation;
    for (Ovd__Fault *fault; (fault = store_next(faults->store, "", after)); frame_free(fault)) {
        text_copy(after, sizeof after, fault->id);
        index_scope(faults, fault);
        count(faults, fault, 1);
    }
}

Ovd__Fault *faults_find(struct faults *faults, uid_t uid, const char *class_id,
                        struct fault_scope scope)
{
    char id[STORE_ID_BYTES];
    const char *scoped = find_by_scope(faults, uid, scope);

    make_id(uid, class_id, id);
    Ovd__Fault *fault = store_get(faults->store, id);
    if (!fault)
        return scoped ? store_get(faults->store, scoped) : NULL;
    if (!*fault->code_hash && !scoped)
        set_scope(faults, *fault, scope);
    return fault;
}

Ovd__Fault *faults_find_earlier(struct faults *faults, const Ovd__Fault *fault)
{
    return faults_find(faults, fault->uid, fault->class_id, scope_of(fault));
}

Ovd__Fault *faults_next(struct faults *faults, const char *prefix, const char *after)
{
    Ovd__Fault *fault = store_next(faults->store, prefix, after);

    while (fault && !faults_is_in_force(fault)) {
        Ovd__Fault *next = store_next(faults->store, prefix, fault->id);

        frame_free(fault);
        fault = next;
    }
    return fault;
}

/* Either may be NULL. */
static void replace(struct faults *faults, const Ovd__Fault *old, const Ovd__Fault *fresh)
{
    char key[STORE_ID_BYTES];

    if (old) {
        make_key(old->uid, scope_of(old), key);
        free(table_take(&faults->by_code, key));
        count(faults, old, -1);
    }
    if (old && (!fresh || strcmp(old->id, fresh->id) != 0))
        store_remove(faults->store, old->id, true);
    if (fresh) {
        store_put(faults->store, fresh->id, &fresh->base, true);
        index_scope(faults, fresh);
        count(faults, fresh, 1);
    }
}

void faults_add(struct faults *faults, Ovd__Fault fault, const Ovd__Fault *earlier)
{
    bool is_provisional = fault.hang && fault.hang->provisional;
    char id[STORE_ID_BYTES], keys[SHAPE_TEXT_BYTES];

    make_id(fault.uid, fault.class_id, id);
    fault.id = id;
    replace(faults, earlier, &fault);
    if (!is_provisional)
        generation_bump(faults->generation);
    log_event("warning", EVENT_FAULT, id,
              "fault report %s: %s now runs isolated for %suser %u, for %s: %s (pid %u: %s)", id,
              fault.override, is_provisional ? "new jobs of " : "", fault.uid,
              shape_format_class_text(fault.shape_class, keys), fault.detail, fault.pid,
              fault.command);
}

/*
 * A crash needs an operator, so its report replaces one that clears itself. But a process that has
 * hung and then dies has only been ended, as by its own watchdog's abort.
 */
void faults_add_crash(struct faults *faults, Ovd__Fault fault)
{
    Ovd__Fault *earlier = faults_find_earlier(faults, &fault);

    if (!earlier || !faults_is_in_force(earlier) || earlier->mismatch ||
        (earlier->hang && (earlier->hang->provisional || earlier->pid != fault.pid)))
        faults_add(faults, fault, earlier);
    frame_free(earlier);
}

void faults_end(struct faults *faults, const Ovd__Fault *fault, const Ovd__Fault *kept,
                const char *how)
{
    replace(faults, fault, kept);
    generation_bump(faults->generation);
    log_event("info", EVENT_FAULT_CLEARED, fault->id, "fault report %s %s", fault->id, how);
}
