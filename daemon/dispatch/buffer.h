/*
 * The memory that clients' tensors are in. The supervisor holds a descriptor for each buffer, so
 * it outlives any executor. Each client has an array of slots, and a buffer's id gives its slot.
 */
#pragma once

#include "daemon/dispatch/dispatcher.h"

#define BUFFER_SLOTS 1024

struct buffer {
    struct dispatcher *dispatcher;
    unsigned references;
    uint64_t id; /* the client's name for it; 0 until the client has been told */
    struct shared_fd memory;
    uint64_t identity; /* equal for two registrations of one memfd, so that overlap is seen */
    const struct device *device; /* NULL for host memory */
};

/* Finds a buffer among one client's slots. The caller must buffer_put it. */
int buffer_get(struct buffer **slots, uint64_t id, struct buffer **found, struct error *err);

/* Drops a reference. Accepts NULL. */
void buffer_put(struct buffer *buffer);

/* Drops the slot's own reference, if it has a buffer. Running calls keep theirs. */
void buffer_empty_slot(struct buffer **slots, size_t slot);
