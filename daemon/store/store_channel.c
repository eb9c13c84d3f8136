#include "daemon/store/store_channel.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

static void transfer(struct store_channel *channel, char *data, size_t size, bool sending)
{
    unsigned timeouts = 0;

    while (size && !channel->failed) {
        ssize_t moved = sending ? send(channel->socket, data, size, MSG_NOSIGNAL)
                                : recv(channel->socket, data, size, 0);
        if (moved > 0) {
            data += moved;
            size -= (size_t)moved;
        } else if (moved < 0 && errno == EAGAIN && channel->keep_waiting) {
            channel->failed = !channel->keep_waiting(++timeouts);
        } else {
            channel->failed = moved == 0 || errno != EINTR;
        }
    }
}

void store_channel_send(struct store_channel *channel, const void *data, size_t size)
{
    transfer(channel, (char *)data, size, true);
}

void store_channel_receive(struct store_channel *channel, void *data, size_t size)
{
    transfer(channel, data, size, false);
}

static void send_chunk(struct store_channel *channel)
{
    store_channel_send(channel, &channel->buffered, sizeof channel->buffered);
    store_channel_send(channel, channel->chunk, channel->buffered);
    channel->buffered = 0;
}

static void append(struct store_channel *channel, const void *data, size_t size)
{
    for (size_t done = 0, part; done < size; done += part) {
        part = sizeof channel->chunk - channel->buffered;
        part = part < size - done ? part : size - done;
        memcpy(channel->chunk + channel->buffered, (const char *)data + done, part);
        channel->buffered += (uint32_t)part;
        if (channel->buffered == sizeof channel->chunk)
            send_chunk(channel);
    }
}

void store_channel_send_record(struct store_channel *channel, const char *id, bool is_removal,
                               const void *packed, size_t size)
{
    static const char PADDING[_Alignof(struct record)];
    struct record head = {.size = (uint32_t)size, .is_removal = is_removal};
    size_t head_bytes = offsetof(struct record, packed);

    memcpy(head.id, id, STORE_ID_DIGITS);
    append(channel, &head, head_bytes);
    append(channel, packed, size);
    append(channel, PADDING, record_bytes(size) - head_bytes - size);
}

void store_channel_end_records(struct store_channel *channel)
{
    if (channel->buffered)
        send_chunk(channel);
    send_chunk(channel);
}

void store_channel_receive_records(struct store_channel *channel, struct table *table)
{
    for (;;) {
        uint32_t size = 0;

        store_channel_receive(channel, &size, sizeof size);
        if (channel->failed || !size)
            break;

        uint8_t *room = size <= STORE_CHANNEL_CHUNK_BYTES ? table_extend_block(table, size) : NULL;
        channel->failed = !room;
        store_channel_receive(channel, room, size);
    }
    channel->failed = channel->failed || !table_index_block(table);
}
