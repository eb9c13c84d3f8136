#include "client/lib/mapping.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>

#include "client/lib/buffer.h"
#include "client/lib/gpu.h"

static int map(struct task *task, const ovd_buffer *buffer, void **address)
{
    if (buffer->kind == OVD__BUFFER_KIND__BUFFER_VMM)
        return gpu_map(task, buffer->device, buffer->fd, buffer->size, address);
    *address = mmap(NULL, buffer->size, PROT_READ | PROT_WRITE, MAP_SHARED, buffer->fd, 0);
    if (*address != MAP_FAILED)
        return 0;

    int code = errno == ENOMEM ? ERR_MEMORY : ERR_SYSTEM;
    return task_fail(task, code, "cannot map a buffer of %" PRIu64 " bytes: %m", buffer->size);
}

static void unmap(const ovd_buffer *buffer, void *address)
{
    if (buffer->kind == OVD__BUFFER_KIND__BUFFER_VMM)
        gpu_unmap(address, buffer->size);
    else
        munmap(address, buffer->size);
}

/* Gives the buffer's address, which becomes `offered` if it has none. */
static void *agree_address(ovd_buffer *buffer, void *offered)
{
    pthread_mutex_lock(&buffer->client->lock);
    if (!buffer->address)
        buffer->address = offered;
    void *address = buffer->address;
    pthread_mutex_unlock(&buffer->client->lock);
    return address;
}

int ovd_buffer_map(ovd_buffer *buffer, void **address)
{
    struct task task;
    void *mine;

    if (!buffer || !address)
        return task_end(&task, task_fail(&task, ERR_INVALID, "the buffer or `address` is NULL"));
    *address = agree_address(buffer, NULL);
    if (*address)
        return 0;

    int rc = map(&task, buffer, &mine);
    if (rc)
        return task_end(&task, rc);
    *address = agree_address(buffer, mine);
    if (*address != mine)
        unmap(buffer, mine);
    return 0;
}

void mapping_release(const ovd_buffer *buffer)
{
    if (buffer->address)
        unmap(buffer, buffer->address);
}
