/* A call without its addresses: all that a lease depends on, in bytes that can be compared. */
#pragma once

#include <stdbool.h>

#include "client/lib/api_call.h"
#include "ovd_override.h"

/* The daemon has a say only in the first. */
enum form_purpose { FORM_FOR_OVERRIDE, FORM_FOR_REFERENCE, FORM_FOR_CHECK };

/* Bytes past the last tensor are undefined. */
struct form {
    uint64_t hash;
    uint64_t context; /* see site.h; 0 on the host */
    char op[32];
    char unwanted[64];
    int32_t purpose; /* enum form_purpose */
    int16_t tensor_count, scalar_count;
    struct ovd_parameter scalars[OVD_MAX_SCALARS];
    /* In the call's order. Here `in_place` names, by that order, the first at the same address. */
    struct ovd_operand tensors[OVD_MAX_OPERANDS];
};

/* Checks only what it needs to. The op's contract is checked once for each new form. */
int form_of_call(struct task *task, const struct ovd_call *call, uint64_t context,
                 struct form *form);

bool form_equal(const struct form *a, const struct form *b);

/* Of each tensor, it compares only the name, the dtype and the number of elements. */
bool form_equal_but_for_layout(const struct form *a, const struct form *b);
