/* Clients' buffers. Each is a descriptor held here, so it outlives any executor. */
#pragma once

#include "daemon/server/client.h"

struct buffer {
    struct daemon *daemon;
    unsigned references;
    uint64_t id; /* the client's name for it; 0 until the client has been told */
    struct shared_fd memory;
    uint64_t identity; /* equal for two registrations of one memfd, so that overlap is seen */
    const struct device *device; /* NULL for host memory */
};

/* Finds one of this client's own buffers. The caller must buffer_put it. */
int buffer_get(struct client *client, uint64_t id, struct buffer **found, struct error *err);

/* Accepts NULL. */
void buffer_put(struct buffer *buffer);

void buffer_release_all(struct client *client);
