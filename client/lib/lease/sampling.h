/* Offers a sample of leased calls to the caller, which may audit them and report a mismatch. */
#pragma once

#include "client/lib/lease/lease.h"

/* Calls call->sample if this call, whose number in its record is `number`, is to be offered. */
void sampling_offer(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                    uint64_t number);
