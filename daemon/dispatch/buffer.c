#include "daemon/dispatch/buffer.h"

#include <inttypes.h>
#include <stdlib.h>

int buffer_get(struct buffer **slots, uint64_t id, struct buffer **found, struct error *err)
{
    struct buffer *buffer = slots[id % BUFFER_SLOTS];

    if (!buffer || !id || buffer->id != id)
        return error_set(err, ERR_NOT_FOUND, "this connection has no buffer %" PRIu64, id);
    buffer->references++;
    *found = buffer;
    return 0;
}

void buffer_put(struct buffer *buffer)
{
    if (!buffer || --buffer->references)
        return;
    dispatcher_close_shared_fd(buffer->dispatcher, &buffer->memory);
    buffer->dispatcher->buffer_count--;
    free(buffer);
}

void buffer_empty_slot(struct buffer **slots, size_t slot)
{
    buffer_put(slots[slot]);
    slots[slot] = NULL;
}
