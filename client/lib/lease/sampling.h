/* Offers a sample of leased calls to the caller, which may audit them and report a mismatch. */
#pragma once

#include "client/lib/lease/lease.h"

/* For each record of the ledger: the numbers of its next call to offer, and of the last plus 1. */
struct sampling {
    _Atomic uint64_t next[LEDGER_MAX_RECORDS], offered[LEDGER_MAX_RECORDS];
};

/* Calls call->sample if this call, whose number in its record is `number`, is to be offered. */
void sampling_offer(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                    uint64_t number);
