/*
 * Makes other calls of the same class, so that a trial can test what a class leaves out: ranks, and
 * each tensor's own strides. Each function changes a checked call, and returns whether it did. The
 * call stays valid and in its class.
 */
#pragma once

#include "kernels/contract/call.h"

/*
 * Gives each dimension but the dense one a wider gap: over twice its own, and one that no other
 * operand or dimension gets.
 */
bool vary_widen(struct call *call, int operand);

/* Like vary_widen, but leaves only the innermost gap, as in a tensor whose rows are padded. */
bool vary_pad(struct call *call, int operand);

/* Makes the operand contiguous, in row-major order. */
bool vary_pack(struct call *call, int operand);

/* Makes the operand dense, with its last two dimensions in the other order of address. */
bool vary_transpose(struct call *call, int operand);

/* Adds a last dimension of size 1, or removes one. */
bool vary_unit_dimension(struct call *call, int operand);

/* Spreads the tokens over `count` dimensions of these sizes, whose product is the token count. */
bool vary_token_dimensions(struct call *call, const int64_t *sizes, int count);
