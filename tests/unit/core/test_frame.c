#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ovd.pb-c.h"
#include "proto/frame.h"
#include "unit.h"

static int sockets[2];
static struct frame_reader reader;
static struct error err;

static int connect_pair(void **state)
{
    (void)state;
    frame_reader_init(&reader, &ovd__request__descriptor, 64);
    return socketpair(AF_UNIX, SOCK_STREAM, 0, sockets);
}

static int close_pair(void **state)
{
    (void)state;
    frame_reader_clear(&reader);
    return close(sockets[0]) || close(sockets[1]);
}

static Ovd__Request request_with(uint64_t id)
{
    Ovd__Request request = OVD__REQUEST__INIT;

    request.id = id;
    return request;
}

/* The id of the frame that is ready, or 0 if none is. */
static uint64_t read_id(int *fd)
{
    ProtobufCMessage *message;

    assert_int_equal(frame_read(&reader, sockets[1], &message, fd, &err), 0);
    uint64_t id = message ? ((Ovd__Request *)message)->id : 0;
    frame_free(message);
    return id;
}

static void test_a_byte_at_a_time(void **state)
{
    Ovd__Request request = request_with(123456789);
    size_t size;
    uint8_t *frame = frame_pack(&request.base, &size);
    int fd = -1;

    (void)state;
    for (size_t i = 0; i < size; i++) {
        assert_int_equal(frame_write(sockets[0], frame + i, 1, i ? -1 : sockets[0], &err), 1);
        assert_int_equal(read_id(&fd), i + 1 < size ? 0 : request.id);
        assert_int_equal(fd >= 0, i + 1 == size);
    }
    close(fd);
    free(frame);
}

static void test_descriptor_stays_with_its_frame(void **state)
{
    int fd;

    (void)state;
    for (uint64_t id = 1; id <= 3; id++) {
        Ovd__Request request = request_with(id);
        assert_int_equal(frame_send(sockets[0], &request.base, id == 2 ? sockets[0] : -1, 0, &err),
                         0);
    }
    for (uint64_t id = 1; id <= 3; id++) {
        assert_int_equal(read_id(&fd), id);
        assert_int_equal(close(fd), id == 2 ? 0 : -1);
    }
}

static void test_oversized_frame_is_refused_by_its_header(void **state)
{
    ProtobufCMessage *message;
    int fd;

    (void)state;
    assert_int_equal(frame_receive(&reader, sockets[1], 0, &message, &fd, &err), ERR_TIMEOUT);
    assert_int_equal(write(sockets[0], "\x41\0\0", 4), 4);
    assert_int_equal(frame_read(&reader, sockets[1], &message, &fd, &err), ERR_PROTOCOL);
    assert_contains(err.message, "65 bytes");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_a_byte_at_a_time, connect_pair, close_pair),
        cmocka_unit_test_setup_teardown(test_descriptor_stays_with_its_frame, connect_pair,
                                        close_pair),
        cmocka_unit_test_setup_teardown(test_oversized_frame_is_refused_by_its_header, connect_pair,
                                        close_pair),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
