#include "daemon/monitor/fault_report.h"

#include "base/text.h"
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

/* Ignores a class with no proof: it was never leased, and a client could fill the store. */
void fault_report_add(struct dispatcher *dispatcher, const struct reporter *reporter,
                      struct ledger_record *record, const char *death)
{
    Ovd__Proof *proof =
        database_is_id(record->class_id) ? store_get(dispatcher->proofs, record->class_id) : NULL;
    Ovd__Fault fault = OVD__FAULT__INIT;
    char detail[80];

    if (!proof)
        return;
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
    fault.detail = detail;
    fault.pid = (uint32_t)reporter->pid;
    fault.command = (char *)reporter->command;
    fault.created = time(NULL);
    faults_add(&dispatcher->faults, fault);
    frame_free(proof);
}
