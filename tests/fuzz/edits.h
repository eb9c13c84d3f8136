/* Bytes as edits to a Run message. Most random messages would fail the very first check. */
#pragma once

#include "daemon/policy/to_proto.h"
#include "tests/fuzz/fuzz.h"

#define EDITS_BUFFER_COUNT (OVD_MAX_OPERANDS + 2)

/*
 * Takes four bytes for each: what to change, in which tensor and dimension, how, and by what.
 * Buffers are numbered from 1 to EDITS_BUFFER_COUNT, and an edit may name one beyond those.
 * The seeds have "paaL" and "saaL", which add 0 to a size and to an offset: one byte from either
 * are the calls that are only just wrong.
 */
void edits_apply(struct proto_call *call, struct bytes edits);
