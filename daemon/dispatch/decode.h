/* Turns a Run message into a call that has been checked against its op's contract. */
#pragma once

#include "daemon/dispatch/buffer.h"

/* The detail of an outcome, for a Run with `reference` set. */
#define DECODE_ASKED_FOR_REFERENCE "the request asked for the reference"

struct decoded_run {
    struct call call;
    struct buffer *buffers[OVD_MAX_OPERANDS];
    const struct device *device;
};

/* Finds each tensor's buffer in a client's `slots`. After success, call decode_release. */
int decode_run(const struct machine *machine, struct buffer **slots, const Ovd__Run *message,
               struct decoded_run *run, struct error *err);
void decode_release(struct decoded_run *run);

/*
 * For a call that will not run here, such as a lease's. Ignores the buffers' ids, and takes only
 * alignment from the offsets. There is nothing to release.
 */
int decode_without_buffers(const struct machine *machine, const Ovd__Run *message,
                           struct decoded_run *run, struct error *err);
