#include "daemon/dispatch/guard_proofs.h"

#include <sys/param.h>

#include "base/text.h"
#include "proto/frame.h"
#include "proto/reason.h"

static void index_proof(struct guard_index *index, const Ovd__Proof *proof)
{
    struct guard_entry entry = {
        .user = proof->guard->uid,
        .bytes = ovd__proof__get_packed_size(proof),
        .created = proof->created,
    };

    text_copy(entry.name, sizeof entry.name, proof->override);
    guard_index_put(index, proof->id, &entry);
}

static void index_packed(void *index, const char *id, const uint8_t *packed, size_t size)
{
    Ovd__Proof *proof = ovd__proof__unpack(NULL, size, packed);

    (void)id;
    if (proof && proof->guard)
        index_proof(index, proof);
    frame_free(proof);
}

const struct guard_index *guard_proofs_index(struct dispatcher *dispatcher)
{
    if (!dispatcher->has_guard_proofs_index)
        store_visit(dispatcher->proofs, index_packed, &dispatcher->guard_proofs);
    dispatcher->has_guard_proofs_index = true;
    return &dispatcher->guard_proofs;
}

Ovd__Proof *guard_proofs_get(struct dispatcher *dispatcher, const struct guard_call *call)
{
    Ovd__Proof *proof = store_get(dispatcher->proofs, call->class_id);
    char class[SHAPE_TEXT_BYTES];

    /* Ids are short. If two classes share one, neither may serve on the other's proof. */
    if (proof && proof->guard && strcmp(proof->variant, call->variant) == 0 &&
        strcmp(proof->shape_class, class_text_format(&call->shape, class)) == 0)
        return proof;
    frame_free(proof);
    return NULL;
}

const Ovd__TokenRange *guard_proofs_range(const Ovd__Proof *proof, const struct guard_call *call)
{
    int64_t tokens = guard_call_tokens(call);

    for (size_t i = 0; proof && i < proof->n_ranges; i++) {
        if (proof->ranges[i]->least <= tokens && tokens <= proof->ranges[i]->most)
            return proof->ranges[i];
    }
    return NULL;
}

static void remove_proof(struct dispatcher *dispatcher, const char *id)
{
    store_remove(dispatcher->proofs, id, true);
    guard_index_remove(&dispatcher->guard_proofs, id);
}

void guard_proofs_remove(struct dispatcher *dispatcher, const char *variant, const char *prefix)
{
    char after[STORE_ID_BYTES] = "";

    for (Ovd__Proof *proof; (proof = store_next(dispatcher->proofs, prefix, after));
         frame_free(proof)) {
        text_copy(after, sizeof after, proof->id);
        if (strcmp(proof->variant, variant) == 0)
            remove_proof(dispatcher, proof->id);
    }
}

/* The class's fault report goes too, since only its proofs limit how many a user can make. */
static void evict(struct dispatcher *dispatcher, uid_t user, const char *id)
{
    Ovd__Fault *fault =
        faults_find(&dispatcher->faults, user, id, (struct fault_scope){"", "", ""});

    if (fault)
        faults_end(&dispatcher->faults, fault, NULL, "cleared: its user has too many proofs");
    frame_free(fault);
    remove_proof(dispatcher, id);
}

static void store_proof(struct dispatcher *dispatcher, const Ovd__Proof *proof)
{
    const struct guard_index *index = guard_proofs_index(dispatcher);
    size_t bytes = ovd__proof__get_packed_size(proof);

    guard_index_remove(&dispatcher->guard_proofs, proof->id);
    for (;;) {
        struct guard_usage usage = guard_index_usage(index, proof->guard->uid);

        if (usage.count < GUARD_PROOFS_MAX_PER_USER &&
            usage.bytes + bytes <= GUARD_PROOFS_LIMIT_BYTES_PER_USER)
            break;
        evict(dispatcher, proof->guard->uid, usage.oldest);
    }
    store_put(dispatcher->proofs, proof->id, &proof->base, true);
    index_proof(&dispatcher->guard_proofs, proof);
}

static Ovd__Proof first_proof(const struct guard_call *call, const Ovd__Verdict *verdict,
                              char class[SHAPE_TEXT_BYTES])
{
    Ovd__Proof proof = OVD__PROOF__INIT;

    proof.id = (char *)call->class_id;
    proof.override = (char *)call->override.name;
    proof.variant = proof.code_hash = (char *)call->variant;
    proof.device_model = (char *)call->device->model;
    proof.shape_class = class_text_format(&call->shape, class);
    proof.n_tokens = 1;
    proof.tokens = (int64_t *)&call->shape.values[GUARD_M];
    proof.kernel_us = verdict->kernel_us;
    proof.reference_us = verdict->reference_us;
    proof.bytes = verdict->bytes;
    proof.cases = verdict->cases;
    proof.slower = strcmp(verdict->reason, REASON_SLOWER) == 0;
    return proof;
}

static bool is_id_taken(struct dispatcher *dispatcher, const struct guard_call *call)
{
    Ovd__Proof *proof = store_get(dispatcher->proofs, call->class_id);
    bool is_taken = proof && strcmp(proof->variant, call->variant) != 0;

    frame_free(proof);
    return is_taken;
}

int guard_proofs_add(struct dispatcher *dispatcher, const struct guard_call *call,
                     const Ovd__Verdict *verdict, struct error *err)
{
    Ovd__TokenRange range = OVD__TOKEN_RANGE__INIT, *ranges[GUARD_PROOF_MAX_RANGES];
    struct value_range counts = shape_class_counts(&call->shape);
    Ovd__GuardOwner owner = guard_call_owner(call);
    char class[SHAPE_TEXT_BYTES];

    if (is_id_taken(dispatcher, call))
        return error_set(err, ERR_LIMIT, "another kernel's proof has the id %s", call->class_id);

    /* A later trial only adds coverage, so that an odd call cannot change the verdict on speed. */
    Ovd__Proof *earlier = guard_proofs_get(dispatcher, call);
    Ovd__Proof proof = earlier ? *earlier : first_proof(call, verdict, class);

    range.least = MAX(verdict->least_tokens, counts.min);
    range.most = MIN(verdict->most_tokens, counts.max);
    range.notes = verdict->notes;
    proof.n_ranges = MIN(proof.n_ranges, GUARD_PROOF_MAX_RANGES - 1);
    for (size_t i = 0; i < proof.n_ranges; i++)
        ranges[i] = proof.ranges[i];
    ranges[proof.n_ranges++] = &range;
    proof.ranges = ranges;
    proof.guard = &owner;
    proof.created = time(NULL);
    proof.release = OVD_VERSION;
    store_proof(dispatcher, &proof);
    frame_free(earlier);
    return 0;
}
