/* What must be true of any call that has passed call_check. */
#pragma once

#include "kernels/contract/call.h"
#include "tests/fuzz/fuzz.h"

/* One past an operand's last byte, from the start of its buffer, in sums that cannot overflow. */
__int128 accepted_call_end(const struct call *call, int index);

/* If the call is small, this also runs its host reference, on inputs that repeat `values`. */
void accepted_call_check(const struct call *call, struct bytes values);
