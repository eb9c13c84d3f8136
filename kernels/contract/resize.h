/* The same call with another count of tokens. */
#pragma once

#include "kernels/contract/call.h"

int64_t resize_tokens(const struct call *call);

/*
 * Keeps the order of each operand's dimensions, the gaps between them and every other attribute, or
 * returns false. Where tokens lie in several strides, the count is rounded towards the call's own.
 */
bool resize_call(const struct call *call, int64_t tokens, struct call *resized);
