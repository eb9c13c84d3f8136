/*
 * The frame decoder, on a real socket. An input is sent as a stream, and as the body of a frame of
 * each type. However it is cut up, the reader must find the frames that a plain walk finds.
 */
#include <endian.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "child.pb-c.h"
#include "proto/frame.h"
#include "tests/fuzz/fuzz.h"
#include "tests/unit/dice.h"

/* Small, so that inputs fall on both sides of it. */
#define LIMIT_BYTES 1024
#define MAX_PIECES 8

struct link {
    int sockets[2];
    struct frame_reader reader;
    struct bytes unsent;
    struct dice dice; /* chooses the cuts, and which pieces carry a descriptor */
};

static void send_piece(struct link *link, size_t size, bool with_fd)
{
    struct error err;
    ssize_t sent =
        frame_write(link->sockets[0], link->unsent.data, size, with_fd ? STDERR_FILENO : -1, &err);

    assert(sent == (ssize_t)size);
    link->unsent = (struct bytes){link->unsent.data + size, link->unsent.size - size};
}

/* Sends the next `size` bytes in pieces, and gives the number of descriptors that went along. */
static int send_in_pieces(struct link *link, size_t size)
{
    int descriptors = 0;

    for (int piece = 1; size; piece++) {
        size_t most = piece == 1 && size > FRAME_HEADER_BYTES ? FRAME_HEADER_BYTES : size;
        size_t part = piece == MAX_PIECES ? size : 1 + (size_t)dice_roll(&link->dice, (int)most);
        bool with_fd = dice_one_in(&link->dice, 16);

        send_piece(link, part, with_fd);
        descriptors += with_fd;
        size -= part;
    }
    return descriptors;
}

/* One read takes at most a piece of the header and a piece of the body. */
static int read_what_came(struct link *link, ProtobufCMessage **message, int *fd)
{
    struct error err;
    int rc = 0;

    *message = NULL;
    for (int i = 0; !rc && !*message && i <= MAX_PIECES; i++)
        rc = frame_read(&link->reader, link->sockets[1], message, fd, &err);
    if (rc)
        fuzz_check_refusal(rc, &err, "");
    return rc;
}

static void check_same(const ProtobufCMessage *got, const ProtobufCMessage *expected)
{
    size_t got_size, expected_size;
    uint8_t *first = frame_pack(got, &got_size), *second = frame_pack(expected, &expected_size);

    assert(got_size == expected_size && memcmp(first, second, got_size) == 0);
    free(first);
    free(second);
}

/* Sends one frame, or what there is of it. False if the stream cannot go on. */
static bool pass_frame(struct link *link)
{
    ProtobufCMessage *message, *expected = NULL;
    struct bytes frame = link->unsent;
    uint32_t length = 1;
    int fd;

    if (frame.size >= FRAME_HEADER_BYTES) {
        memcpy(&length, frame.data, sizeof length);
        length = le32toh(length);
    }
    bool allowed = length >= 1 && length <= LIMIT_BYTES;
    size_t size = FRAME_HEADER_BYTES + (allowed ? length : 0);
    bool whole = size <= frame.size;
    int descriptors = send_in_pieces(link, whole ? size : frame.size);
    int rc = read_what_came(link, &message, &fd);

    if (whole && allowed && descriptors <= 1)
        expected = protobuf_c_message_unpack(link->reader.type, NULL, length,
                                             frame.data + FRAME_HEADER_BYTES);
    if (!expected) {
        assert(!message && fd == -1);
        assert(rc == (whole || descriptors > 1 ? ERR_PROTOCOL : 0));
        if (!rc) {
            shutdown(link->sockets[0], SHUT_WR);
            assert(read_what_came(link, &message, &fd) == ERR_DISCONNECTED);
        }
        return false;
    }
    assert(!rc && message && (fd >= 0) == descriptors);
    check_same(message, expected);
    if (fd >= 0) {
        assert(fcntl(fd, F_GETFD) == FD_CLOEXEC);
        close(fd);
    }
    frame_free(message);
    frame_free(expected);
    return true;
}

/* The two lowest that are free, which are those that a frame's descriptors would get. */
static void find_free_descriptors(int fds[2])
{
    for (int i = 0; i < 2; i++)
        fds[i] = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
    for (int i = 0; i < 2; i++)
        close(fds[i]);
}

static void pass_stream(const ProtobufCMessageDescriptor *type, struct bytes stream)
{
    struct link link = {.unsent = stream};
    int rc = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, link.sockets);
    int before[2], after[2];

    assert(!rc);
    find_free_descriptors(before);
    for (size_t i = 0; i < stream.size; i++)
        link.dice.state = link.dice.state * 31 + stream.data[i];
    frame_reader_init(&link.reader, type, LIMIT_BYTES);
    while (pass_frame(&link))
        continue;
    frame_reader_clear(&link.reader);
    find_free_descriptors(after);
    assert(memcmp(before, after, sizeof after) == 0);
    close(link.sockets[0]);
    close(link.sockets[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const ProtobufCMessageDescriptor *const TYPES[] = {
        &ovd__request__descriptor, &ovd__reply__descriptor, &ovd__child_request__descriptor,
        &ovd__child_reply__descriptor, NULL};
    size_t frame_bytes = FRAME_HEADER_BYTES + size;
    uint8_t *frames = alloc_zeroed(2, frame_bytes);
    uint32_t header = htole32((uint32_t)size);

    pass_stream(TYPES[0], (struct bytes){data, size});
    /* Twice over, so that whatever one frame leaves in the reader meets the next. */
    memcpy(frames, &header, sizeof header);
    memcpy(frames + sizeof header, data, size);
    memcpy(frames + frame_bytes, frames, frame_bytes);
    for (size_t i = 0; TYPES[i]; i++)
        pass_stream(TYPES[i], (struct bytes){frames, 2 * frame_bytes});
    free(frames);
    return 0;
}
