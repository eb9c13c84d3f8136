/* The key of the lease cache: everything about a call except its addresses, laid out for memcmp. */
#pragma once

#include <stdbool.h>

#include "client/lib/api_call.h"
#include "ovd_guard.h"
#include "ovd_override.h"

/* What a lease is for. The daemon is asked for the first two, and reference.c makes the others. */
enum call_key_purpose {
    CALL_KEY_FOR_OVERRIDE,
    CALL_KEY_FOR_GUARD,
    CALL_KEY_FOR_REFERENCE,
    CALL_KEY_FOR_CHECK,
};

/* Bytes past the last tensor, or past `guard`, are undefined. */
struct call_key {
    uint64_t hash;
    uint64_t context; /* from call_device_find_gpu; 0 on the host */
    char op[32];
    char unwanted[64];
    int32_t purpose; /* enum call_key_purpose */
    int16_t tensor_count, scalar_count;
    struct ovd_parameter scalars[OVD_MAX_SCALARS];
    union {
        /*
         * In the call's order. `in_place` is 1 plus the index of the first tensor at the same
         * address, or 0.
         */
        struct ovd_operand tensors[OVD_MAX_OPERANDS];
        /* For CALL_KEY_FOR_GUARD, which has no op, scalars or tensors. */
        struct {
            char name[64], identity[72], keys[128];
        } guard;
    };
};

/* Checks only what it needs to make the key. The op's contract is checked once for each new key. */
int call_key_of_call(struct api_call *api, const struct ovd_call *call, uint64_t context,
                     struct call_key *key);

int call_key_of_guard(struct api_call *api, const struct ovd_guard_call *call, uint64_t context,
                      struct call_key *key);

bool call_key_equal(const struct call_key *a, const struct call_key *b);

/* As call_key_equal, but of each tensor it compares only the name, dtype and number of elements. */
bool call_key_equal_but_for_layout(const struct call_key *a, const struct call_key *b);
