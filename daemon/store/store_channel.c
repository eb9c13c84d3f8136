#include "daemon/store/store_channel.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

static void transfer(struct process_wire *wire, char *data, size_t size, bool sending)
{
    unsigned timeouts = 0;

    while (size && !wire->failed) {
        ssize_t moved = sending ? send(wire->socket, data, size, MSG_NOSIGNAL)
                                : recv(wire->socket, data, size, 0);
        if (moved > 0) {
            data += moved;
            size -= (size_t)moved;
        } else if (moved < 0 && errno == EAGAIN && wire->keep_waiting) {
            wire->failed = !wire->keep_waiting(++timeouts);
        } else {
            wire->failed = moved == 0 || errno != EINTR;
        }
    }
}

void process_wire_send(struct process_wire *wire, const void *data, size_t size)
{
    transfer(wire, (char *)data, size, true);
}

void process_wire_receive(struct process_wire *wire, void *data, size_t size)
{
    transfer(wire, data, size, false);
}

static void send_chunk(struct process_wire *wire)
{
    process_wire_send(wire, &wire->buffered, sizeof wire->buffered);
    process_wire_send(wire, wire->chunk, wire->buffered);
    wire->buffered = 0;
}

static void append(struct process_wire *wire, const void *data, size_t size)
{
    for (size_t done = 0, part; done < size; done += part) {
        part = sizeof wire->chunk - wire->buffered;
        part = part < size - done ? part : size - done;
        memcpy(wire->chunk + wire->buffered, (const char *)data + done, part);
        wire->buffered += (uint32_t)part;
        if (wire->buffered == sizeof wire->chunk)
            send_chunk(wire);
    }
}

void process_wire_send_record(struct process_wire *wire, const char *id, bool is_removal,
                              const void *packed, size_t size)
{
    static const char PADDING[_Alignof(struct record)];
    struct record head = {.size = (uint32_t)size, .is_removal = is_removal};
    size_t head_bytes = offsetof(struct record, packed);

    memcpy(head.id, id, ID_DIGITS);
    append(wire, &head, head_bytes);
    append(wire, packed, size);
    append(wire, PADDING, record_bytes(size) - head_bytes - size);
}

void process_wire_end_records(struct process_wire *wire)
{
    if (wire->buffered)
        send_chunk(wire);
    send_chunk(wire);
}

void process_wire_receive_records(struct process_wire *wire, struct table *table)
{
    for (;;) {
        uint32_t size = 0;

        process_wire_receive(wire, &size, sizeof size);
        if (wire->failed || !size)
            break;

        uint8_t *room = size <= PROCESS_CHUNK_BYTES ? table_extend_block(table, size) : NULL;
        wire->failed = !room;
        process_wire_receive(wire, room, size);
    }
    wire->failed = wire->failed || !table_index_block(table);
}
