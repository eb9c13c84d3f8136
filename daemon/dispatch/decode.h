/* Turns a Run message into a checked call on a client's own buffers. */
#pragma once

#include "daemon/dispatch/buffer.h"

/* The detail of an outcome, for a Run with `reference` set. */
#define DECODE_ASKED_FOR_REFERENCE "the request asked for the reference"

struct decoded_run {
    struct call call;
    struct buffer *buffers[OVD_MAX_OPERANDS];
    const struct device *device;
};

/* After success the caller must decode_release it. */
int decode_run(struct client *client, const Ovd__Run *message, struct decoded_run *run,
               struct error *err);
void decode_release(struct decoded_run *run);

/* Ignores the buffers, and takes only alignment from the offsets. There is nothing to release. */
int decode_without_buffers(const struct machine *machine, const Ovd__Run *message,
                           struct decoded_run *run, struct error *err);
