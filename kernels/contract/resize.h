/* Makes the same call with another token count, so that a trial can test the rest of its class. */
#pragma once

#include "kernels/contract/call.h"

/* The call's own token count. */
int64_t resize_tokens(const struct call *call);

/* What resize_call keeps the count a multiple of. It is 1 if the tokens are evenly spaced. */
int64_t resize_step(const struct call *call);

/*
 * Keeps the order of each operand's dimensions, the gaps between them and every other attribute, or
 * else returns false. If the tokens span dimensions that cannot be merged, only the outermost is
 * resized, and the count is rounded towards the call's own.
 */
bool resize_call(const struct call *call, int64_t tokens, struct call *resized);
