#include "daemon/store/faults.h"

#include <stdio.h>

#include "base/log.h"
#include "base/text.h"
#include "daemon/digest.h"
#include "daemon/event.h"
#include "kernels/shape.h"
#include "proto/frame.h"

/* Stored reports are found by these ids: to change how they are made is to change the format. */
static void make_id(uid_t uid, const char *class_id, char id[DENIAL_ID_BYTES])
{
    char user[16];

    snprintf(user, sizeof user, "%u", uid);
    digest_texts((const char *[]){user, class_id, NULL}, id, DENIAL_ID_BYTES);
}

void faults_init(struct faults *faults, struct generation *generation)
{
    char after[DENIAL_ID_BYTES] = "";

    faults->generation = generation;
    for (Ovd__Fault *fault; (fault = store_next(faults->store, "", after)); frame_free(fault)) {
        text_copy(after, sizeof after, fault->id);
        faults->count++;
    }
}

Ovd__Fault *faults_find(struct faults *faults, uid_t uid, const char *class_id)
{
    char id[DENIAL_ID_BYTES];

    make_id(uid, class_id, id);
    return store_get(faults->store, id);
}

void faults_add(struct faults *faults, Ovd__Fault fault)
{
    char id[DENIAL_ID_BYTES];

    make_id(fault.uid, fault.class_id, id);
    Ovd__Fault *earlier = store_get(faults->store, id);
    if (earlier) {
        frame_free(earlier);
        return;
    }
    fault.id = id;
    store_put(faults->store, id, &fault.base, true);
    faults->count++;
    generation_bump(faults->generation);

    char keys[SHAPE_TEXT_BYTES];
    log_event("warning", EVENT_FAULT, id,
              "fault report %s: %s now runs isolated for user %u, for %s: %s (pid %u: %s)", id,
              fault.override, fault.uid, shape_format_class_text(fault.shape_class, keys),
              fault.detail, fault.pid, fault.command);
}

void faults_remove(struct faults *faults, const char *id)
{
    store_remove(faults->store, id, true);
    faults->count--;
    generation_bump(faults->generation);
    log_event("info", EVENT_FAULT_CLEARED, id, "fault report %s cleared", id);
}
