/*
 * What a proof covers within its class: the arrangements of tensors, the scalars, the token counts
 * and the offsets that its trials ran. A call outside them needs another trial.
 */
#pragma once

#include "kernels/contract/call.h"
#include "ovd.pb-c.h"

#define PROOF_COVERAGE_MAX_ARRANGEMENTS 512

/* Starts as zeros. The fields are those of the wire's Coverage. */
struct proof_coverage {
    uint64_t arrangements[PROOF_COVERAGE_MAX_ARRANGEMENTS];
    size_t arrangement_count;
    int64_t most_tokens;
    uint64_t most_bytes[OVD_MAX_OPERANDS];
    double least_scalars[OVD_MAX_SCALARS], most_scalars[OVD_MAX_SCALARS];
    Ovd__Coverage message;
};

/* Adds a call that has passed. */
void proof_coverage_add(struct proof_coverage *coverage, const struct call *call);

/* Adds what an earlier proof of the class covers, as far as there is room. It may be NULL. */
void proof_coverage_merge(struct proof_coverage *coverage, const Ovd__Coverage *earlier);

/* The result lies in *coverage. */
Ovd__Coverage *proof_coverage_message(struct proof_coverage *coverage);

/* `coverage` may be NULL, which covers nothing. */
bool proof_coverage_has(const Ovd__Coverage *coverage, const struct call *call);
