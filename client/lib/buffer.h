/*
 * Memory that a client shares with the daemon. A buffer keeps its descriptor, so that it can be
 * registered again on a new connection.
 */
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

    /* Under the client's lock. */
    LIST_ENTRY(ovd_buffer) link;
    void *address;       /* NULL until it is mapped */
    bool registering;    /* a thread is registering it again */
    uint64_t connection; /* the serial of the connection on which `id` is valid */
    uint64_t id;
};

/* Gives the buffer's id on this connection. Registers the buffer there first, if need be. */
int buffer_id_on(struct api_call *api, struct connection *connection, ovd_buffer *buffer,
                 uint64_t *id);

/* In a forked child: forgets the parent's GPU mappings, and registrations in progress. */
void buffer_inherit_all(ovd_client *client);

/* In a forked child: frees a buffer without telling the daemon. Accepts NULL. */
void buffer_forget(ovd_buffer *buffer);

/* Frees all of a client's buffers without telling the daemon. Takes the lock itself. */
void buffer_destroy_all(ovd_client *client);
