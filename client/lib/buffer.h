/* Buffers. Each keeps its descriptor, so that it can be registered on any later connection. */
#pragma once

#include "client/lib/connection.h"

#define BUFFER_DEVICE_BYTES 64

struct ovd_buffer {
    /* Constant once the caller has the buffer. */
    ovd_client *client;
    uint64_t serial;
    Ovd__BufferKind kind;
    int fd;
    uint64_t size;
    char device[BUFFER_DEVICE_BYTES];

    LIST_ENTRY(ovd_buffer) link;
    void *address;
    bool registering;
    uint64_t connection; /* the serial of the connection on which `id` names it */
    uint64_t id;
};

/* The buffer's id on this connection, where it is registered first if need be. */
int buffer_identify(struct task *task, struct connection *connection, ovd_buffer *buffer,
                    uint64_t *id);

/* For a forked child, which has neither the parent's threads nor its GPU mappings. */
void buffer_inherit_all(ovd_client *client);

/* For a forked child too: lets go of one that only its parent has a use for. Accepts NULL. */
void buffer_forget(ovd_buffer *buffer);

/* Tells the daemon nothing. Takes the lock itself. */
void buffer_destroy_all(ovd_client *client);
