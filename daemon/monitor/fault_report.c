#include "daemon/monitor/fault_report.h"

#include "base/text.h"
#include "daemon/denials/hang_reports.h"
#include "daemon/denials/mismatch_reports.h"
#include "daemon/dispatch/variant.h"
#include "proto/frame.h"

struct reporter fault_report_reporter(const struct client *client)
{
    struct reporter reporter = {client->peer.uid, client->peer.pid};

    memcpy(reporter.command, client->command, sizeof reporter.command);
    return reporter;
}

/* The hash of the leased code, which may differ from what is installed. "" if it is not known. */
static const char *code_hash_of(const struct dispatcher *dispatcher, const Ovd__Proof *proof)
{
    const struct variant *variant;

    LIST_FOREACH (variant, &dispatcher->variants, link) {
        if (strcmp(variant->hash, proof->variant) == 0)
            return variant->recipe.override->code_hash;
    }
    return proof->code_hash;
}

/* The PyTorch shim knows these kinds by the first word. NULL for a crash. */
static const char *describe_kind(const struct reporter *reporter, uint32_t fault)
{
    if (fault == FAULT_MISMATCH)
        return "mismatch: an audit in the job found wrong results";
    if (fault == FAULT_HUNG)
        return "hang: the kernel ran for longer than launch_timeout";
    if (fault != FAULT_STALLED)
        return NULL;
    return reporter->may_resume
               ? "hang suspected: a stream has stopped with the kernel outstanding"
               : "hang suspected: the job ended on a stopped stream, with the kernel outstanding";
}

/*
 * Ignores a class with no proof, or with one of another user's guard: it was never leased, and a
 * client could fill the store.
 */
void fault_report_add(struct dispatcher *dispatcher, const struct reporter *reporter,
                      struct ledger_record *record, const char *death)
{
    Ovd__Proof *proof =
        database_is_id(record->class_id) ? store_get(dispatcher->proofs, record->class_id) : NULL;
    Ovd__Fault fault = OVD__FAULT__INIT;
    const char *kind = describe_kind(reporter, record->fault);
    char detail[80];

    if (!proof || (proof->guard && proof->guard->uid != reporter->uid)) {
        frame_free(proof);
        return;
    }
    text_copy(detail, sizeof detail, death);
    if (record->fault)
        snprintf(detail, sizeof detail, "the process met CUDA error %u while it held a lease",
                 (unsigned)record->fault);
    fault.uid = reporter->uid;
    fault.class_id = record->class_id;
    fault.override = proof->override;
    fault.variant = proof->variant;
    fault.shape_class = text_sanitize(record->shape_class, false);
    fault.code_hash = (char *)code_hash_of(dispatcher, proof);
    fault.device_model = proof->device_model;
    fault.class_keys = proof->shape_class;
    fault.detail = kind ? (char *)kind : detail;
    fault.pid = (uint32_t)reporter->pid;
    fault.command = (char *)reporter->command;
    fault.created = time(NULL);
    if (record->fault == FAULT_RESUMED)
        hang_reports_withdraw(&dispatcher->faults, &fault);
    else if (record->fault == FAULT_HUNG)
        hang_reports_add(&dispatcher->faults, fault, HANG_KNOWN);
    else if (record->fault == FAULT_STALLED)
        hang_reports_add(&dispatcher->faults, fault,
                         reporter->may_resume ? HANG_PROVISIONAL : HANG_SUSPECTED);
    else if (record->fault == FAULT_MISMATCH)
        mismatch_reports_add(&dispatcher->faults, fault);
    else
        faults_add_crash(&dispatcher->faults, fault);
    frame_free(proof);
}
