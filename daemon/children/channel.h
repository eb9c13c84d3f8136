/* Frames on a socket, driven by the loop. Used for clients and for children alike. */
#pragma once

#include <stdbool.h>
#include <uv.h>

#include "proto/frame.h"

/* A peer that leaves this much unread is cut off. */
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
     * Takes a descriptor that the channel must hold, for a frame that is queued or partly read.
     * Returns the one to hold in its place, or a negative code. May be NULL.
     */
    int (*keep)(int fd, struct error *err);
};

/* The owner keeps `socket`, and may close it after channel_close. NULL if it cannot be polled. */
struct channel *channel_open(uv_loop_t *loop, int socket, const struct channel_events *events,
                             void *owner);

/* Safe inside an event. No event follows, and what is unsent is dropped. */
void channel_close(struct channel *channel);

/* The caller keeps `fd`, which may be -1. A failure shows later, as the channel's end. */
void channel_send(struct channel *channel, const ProtobufCMessage *message, int fd);

/* The same, but if there is no room for `fd` it sends nothing, fails, and leaves the channel good.
 */
int channel_try_send(struct channel *channel, const ProtobufCMessage *message, int fd,
                     struct error *err);

/* No fewer than the descriptors that the peer has been sent and has not read. */
unsigned channel_unread_descriptors(struct channel *channel);

/* Whether every frame has been sent whole. */
bool channel_is_flushed(const struct channel *channel);

/* Delivers what has arrived, without waiting for the loop to poll. */
void channel_drain(struct channel *channel);
