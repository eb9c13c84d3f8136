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

/* Stands in for a descriptor that was dropped because this process had too many open. */
#define FRAME_FD_LOST (-2)

/* Holds a partly received frame between reads. */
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
 * Reads without blocking. Returns 0 with *message NULL if no whole frame has arrived yet. The
 * caller frees the message with frame_free, and owns *fd, which is negative if the frame had none.
 * Returns ERR_DISCONNECTED at the end of the stream. After any error the stream is unusable.
 */
int frame_read(struct frame_reader *reader, int socket, ProtobufCMessage **message, int *fd,
               struct error *err);

/* Like frame_read, but waits. Returns ERR_TIMEOUT at the deadline, and the stream stays usable. */
int frame_receive(struct frame_reader *reader, int socket, uint64_t deadline_ns,
                  ProtobufCMessage **message, int *fd, struct error *err);

/* Waits for one poll(2) event, and retries after signals. Returns ERR_TIMEOUT at the deadline. */
int frame_wait(int fd, short event, uint64_t deadline_ns, struct error *err);

/* Frees any unpacked protobuf message. Accepts NULL. */
void frame_free(void *message);

/* Packs a header and a message into memory that the caller frees. NULL if out of memory. */
uint8_t *frame_pack(const ProtobufCMessage *message, size_t *size);

/*
 * Sends what fits, without blocking or SIGPIPE. `fd` goes with the first byte unless it is -1.
 * Returns the bytes sent, which may be 0, or a negative code.
 */
ssize_t frame_write(int socket, const uint8_t *data, size_t size, int fd, struct error *err);

/*
 * Sends a whole frame, waiting as needed. Returns ERR_TIMEOUT if none of it was sent by the
 * deadline. If only a part was sent, returns ERR_PROTOCOL, and the stream is unusable.
 */
int frame_send(int socket, const ProtobufCMessage *message, int fd, uint64_t deadline_ns,
               struct error *err);
