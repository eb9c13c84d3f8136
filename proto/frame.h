/* Frames on a Unix stream socket: a 4-byte little-endian length, a message, at most one fd. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/error.h"

#define WIRE_VERSION 1
#define WIRE_MAX_DEVICES 64
#define FRAME_HEADER_BYTES 4
#define FRAME_REQUEST_LIMIT_BYTES (64 << 10)
#define FRAME_REPLY_LIMIT_BYTES (4 << 20)

/* In place of a descriptor that came while this process had too many open. */
#define FRAME_FD_LOST (-2)

/* Holds a frame while it arrives, so a read that stops part of the way can go on later. */
struct frame_reader {
    const ProtobufCMessageDescriptor *type;
    uint32_t limit_bytes;
    uint64_t spin_ns; /* frame_receive polls this long before it sleeps; see spin.h */
    uint8_t header[FRAME_HEADER_BYTES];
    uint8_t *body;
    size_t received_bytes; /* header included */
    int fd;
};

void frame_reader_init(struct frame_reader *reader, const ProtobufCMessageDescriptor *type,
                       uint32_t limit_bytes);
void frame_reader_clear(struct frame_reader *reader);

/*
 * Reads without blocking. Returns 0 with *message NULL if no whole frame is there yet. The caller
 * frees a message with frame_free, and owns *fd, which is negative if it has none.
 * ERR_DISCONNECTED at the end of the stream. After any error the stream is out of step.
 */
int frame_read(struct frame_reader *reader, int socket, ProtobufCMessage **message, int *fd,
               struct error *err);

/* The same, but waits. ERR_TIMEOUT at the deadline, after which the stream is still good. */
int frame_receive(struct frame_reader *reader, int socket, uint64_t deadline_ns,
                  ProtobufCMessage **message, int *fd, struct error *err);

/* Waits for one poll(2) event, through signals. ERR_TIMEOUT at the deadline. */
int frame_wait(int fd, short event, uint64_t deadline_ns, struct error *err);

/* Takes any unpacked message, or NULL. */
void frame_free(void *message);

/* Header and message in one allocation, which the caller frees. NULL if memory is short. */
uint8_t *frame_pack(const ProtobufCMessage *message, size_t *size);

/*
 * Sends what fits, without blocking or SIGPIPE. `fd` goes with the first byte unless it is -1.
 * Returns the bytes sent, which may be 0, or a negative code.
 */
ssize_t frame_write(int socket, const uint8_t *data, size_t size, int fd, struct error *err);

/*
 * Sends a whole frame, waiting as needed. ERR_TIMEOUT if none of it went by the deadline. If only
 * a part did, the stream is out of step and the code is ERR_PROTOCOL.
 */
int frame_send(int socket, const ProtobufCMessage *message, int fd, uint64_t deadline_ns,
               struct error *err);
