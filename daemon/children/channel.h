/* Sends and receives framed messages on a socket without blocking, for clients and children. */
#pragma once

#include <stdbool.h>
#include <uv.h>

#include "proto/frame.h"

/* The channel ends if this much is waiting to be sent, because the peer is not reading. */
#define CHANNEL_BACKLOG_LIMIT_BYTES (8 << 20)

struct channel;

struct channel_events {
    const ProtobufCMessageDescriptor *type;
    uint32_t limit_bytes;
    /* The message is borrowed. The callee owns `fd`, which may be -1. */
    void (*message)(void *owner, const ProtobufCMessage *message, int fd);
    /* Nothing more will be read. ERR_DISCONNECTED is an ordinary end of file. */
    void (*ended)(void *owner, const struct error *why);
    /*
     * Called when the channel must hold on to a descriptor, because its frame is queued or partly
     * read. It takes `fd`, and returns the descriptor to hold instead or a negative code. This lets
     * the owner count it against a limit. May be NULL.
     */
    int (*keep)(int fd, struct error *err);
};

/* The owner keeps `socket`, and may close it after channel_close. NULL if it cannot be polled. */
struct channel *channel_open(uv_loop_t *loop, int socket, const struct channel_events *events,
                             void *owner);

/* May be called from one of the channel's events. No event follows, and unsent frames are lost. */
void channel_close(struct channel *channel);

/* The caller keeps `fd`, which may be -1. A failure shows later, as the channel's end. */
void channel_send(struct channel *channel, const ProtobufCMessage *message, int fd);

/* As channel_send, but if `fd` cannot be queued it fails, sends nothing and stays open. */
int channel_try_send(struct channel *channel, const ProtobufCMessage *message, int fd,
                     struct error *err);

/* An upper bound on the descriptors that were sent to the peer and that it has not read. */
unsigned channel_unread_descriptors(struct channel *channel);

/* Whether every frame has been sent whole. */
bool channel_is_flushed(const struct channel *channel);

/* Delivers what has arrived, without waiting for the loop to poll. */
void channel_drain(struct channel *channel);
