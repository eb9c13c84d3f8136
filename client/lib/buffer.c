#include "client/lib/buffer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "client/lib/exchange.h"
#include "client/lib/mapping.h"

/* ---- Registering ---- */

/* Takes what the daemon made of a new buffer, and its descriptor if the daemon allocated it. */
static int adopt(struct task *task, ovd_buffer *buffer, const Ovd__Buffer *added, int *fd)
{
    if (buffer->kind == OVD__BUFFER_KIND__BUFFER_DEVICE) {
        if (*fd < 0)
            return task_fail(task, ERR_PROTOCOL, "the daemon's buffer came with no descriptor");
        buffer->fd = *fd;
        *fd = -1;
    }
    buffer->kind = added->kind;
    buffer->size = added->size;
    text_copy(buffer->device, sizeof buffer->device, added->device);
    return 0;
}

static int add(struct task *task, struct connection *connection, void *context)
{
    ovd_buffer *buffer = context;
    Ovd__AddBuffer add_buffer = OVD__ADD_BUFFER__INIT;
    Ovd__Request request = OVD__REQUEST__INIT;
    struct exchange_terms terms = {.request = &request, .request_fd = buffer->fd};

    add_buffer.kind = buffer->kind;
    if (buffer->kind != OVD__BUFFER_KIND__BUFFER_MEMFD) {
        add_buffer.size = buffer->size;
        add_buffer.device = buffer->device;
    }
    request.body_case = OVD__REQUEST__BODY_ADD_BUFFER;
    request.add_buffer = &add_buffer;

    int rc = exchange_perform(task, connection, &terms);
    if (rc)
        return rc;
    if (terms.reply_fd == FRAME_FD_LOST)
        rc = task_fail(task, ERR_LIMIT, "cannot receive the buffer: too many open files");
    else if (!buffer->connection)
        rc = adopt(task, buffer, terms.reply->buffer, &terms.reply_fd);
    buffer->connection = connection->serial;
    buffer->id = terms.reply->buffer->id;
    if (rc)
        connection_release_later(connection, buffer->id);
    if (terms.reply_fd >= 0)
        close(terms.reply_fd);
    frame_free(terms.reply);
    return rc;
}

int buffer_identify(struct task *task, struct connection *connection, ovd_buffer *buffer,
                    uint64_t *id)
{
    int rc = 0;

    while (!rc && buffer->connection != connection->serial) {
        if (buffer->registering) {
            rc = task_wait(task, &task->client->changed, "a buffer to be registered again");
            continue;
        }
        buffer->registering = true;
        rc = add(task, connection, buffer);
        buffer->registering = false;
        pthread_cond_broadcast(&task->client->changed);
        if (rc < 0)
            error_format(&task->err, rc, "cannot register a buffer again: %s", task->err.message);
    }
    *id = buffer->id;
    return rc;
}

/* ---- Creating ---- */

static void destroy(ovd_buffer *buffer)
{
    mapping_release(buffer);
    if (buffer->fd >= 0)
        close(buffer->fd);
    free(buffer);
}

static int make_memfd(struct task *task, ovd_buffer *buffer)
{
    buffer->fd = memfd_create("ovd-buffer", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (buffer->fd < 0)
        return task_fail(task, ERR_SYSTEM, "memfd_create: %m");
    if (ftruncate(buffer->fd, (off_t)buffer->size))
        return task_fail(task, ERR_LIMIT, "cannot make a buffer of %" PRIu64 " bytes: %m",
                         buffer->size);
    if (fcntl(buffer->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW))
        return task_fail(task, ERR_SYSTEM, "cannot seal a memfd: %m");
    return 0;
}

static int copy_descriptor(struct task *task, ovd_buffer *buffer, int fd)
{
    buffer->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (buffer->fd >= 0)
        return 0;

    int code = errno == EBADF ? ERR_INVALID : ERR_SYSTEM;
    return task_fail(task, code, "cannot use descriptor %d: %m", fd);
}

struct recipe {
    Ovd__BufferKind kind;
    const char *device;
    uint64_t size;
    const int *fd; /* the caller's own memory, or NULL */
};

static int prepare(struct task *task, ovd_buffer *buffer, const struct recipe *recipe)
{
    const char *device = recipe->device ? recipe->device : "";

    *buffer =
        (ovd_buffer){.client = task->client, .kind = recipe->kind, .fd = -1, .size = recipe->size};
    if (strlen(device) >= sizeof buffer->device)
        return task_fail(task, ERR_NOT_FOUND, "no device '%s'", device);
    text_copy(buffer->device, sizeof buffer->device, device);
    if (recipe->fd)
        return copy_descriptor(task, buffer, *recipe->fd);
    return recipe->kind == OVD__BUFFER_KIND__BUFFER_MEMFD ? make_memfd(task, buffer) : 0;
}

static int create(ovd_client *client, struct recipe recipe, int timeout_ms, ovd_buffer **out)
{
    struct task task;

    if (!out)
        return task_end(&task, task_fail(&task, ERR_INVALID, "the place for the buffer is NULL"));
    *out = NULL;

    int rc = task_begin(&task, client, timeout_ms);
    if (rc)
        return task_end(&task, rc);

    ovd_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return task_end(&task, task_fail(&task, ERR_MEMORY, "no memory for a buffer"));
    rc = prepare(&task, buffer, &recipe);
    if (!rc)
        rc = client_perform(&task, add, buffer);
    if (rc) {
        destroy(buffer);
        return task_end(&task, rc);
    }
    pthread_mutex_lock(&client->lock);
    buffer->serial = ++client->last_serial;
    LIST_INSERT_HEAD(&client->buffers, buffer, link);
    pthread_mutex_unlock(&client->lock);
    *out = buffer;
    return 0;
}

int ovd_buffer_create_host(ovd_client *client, uint64_t size, int timeout_ms, ovd_buffer **buffer)
{
    struct recipe recipe = {.kind = OVD__BUFFER_KIND__BUFFER_MEMFD, .size = size};

    return create(client, recipe, timeout_ms, buffer);
}

int ovd_buffer_register_memfd(ovd_client *client, int fd, int timeout_ms, ovd_buffer **buffer)
{
    struct recipe recipe = {.kind = OVD__BUFFER_KIND__BUFFER_MEMFD, .fd = &fd};

    return create(client, recipe, timeout_ms, buffer);
}

int ovd_buffer_create_device(ovd_client *client, const char *device, uint64_t size, int timeout_ms,
                             ovd_buffer **buffer)
{
    struct recipe recipe = {OVD__BUFFER_KIND__BUFFER_DEVICE, device, size, NULL};

    return create(client, recipe, timeout_ms, buffer);
}

int ovd_buffer_register_vmm(ovd_client *client, const char *device, int fd, uint64_t size,
                            int timeout_ms, ovd_buffer **buffer)
{
    struct recipe recipe = {OVD__BUFFER_KIND__BUFFER_VMM, device, size, &fd};

    return create(client, recipe, timeout_ms, buffer);
}

uint64_t ovd_buffer_size(const ovd_buffer *buffer)
{
    return buffer ? buffer->size : 0;
}

int ovd_buffer_fd(const ovd_buffer *buffer)
{
    return buffer ? buffer->fd : -1;
}

/* ---- Releasing ---- */

/* A buffer goes with its connection, so there is nothing to do unless that is the current one. */
static int unregister(struct task *task, const ovd_buffer *buffer)
{
    struct connection *connection = task->client->current;
    Ovd__ReleaseBuffer release = OVD__RELEASE_BUFFER__INIT;
    Ovd__Request request = OVD__REQUEST__INIT;
    struct exchange_terms terms = {.request = &request, .request_fd = -1};

    if (!connection || connection->serial != buffer->connection)
        return 0;
    release.id = buffer->id;
    request.body_case = OVD__REQUEST__BODY_RELEASE_BUFFER;
    request.release_buffer = &release;

    int rc = exchange_perform(task, connection_hold(connection), &terms);
    connection_drop(connection);
    frame_free(terms.reply);
    return rc == CONNECTION_RETIRED || rc == ERR_DISCONNECTED ? 0 : rc;
}

int ovd_buffer_release(ovd_buffer *buffer, int timeout_ms)
{
    if (!buffer)
        return 0;

    ovd_client *client = buffer->client;
    struct task task;
    int rc = task_begin(&task, client, timeout_ms);

    pthread_mutex_lock(&client->lock);
    LIST_REMOVE(buffer, link);
    if (!rc) {
        rc = unregister(&task, buffer);
    } else if (client->current && client->current->serial == buffer->connection) {
        struct connection *connection = connection_hold(client->current);
        connection_release_later(connection, buffer->id);
        connection_drop(connection);
    }
    pthread_mutex_unlock(&client->lock);
    destroy(buffer);
    return task_end(&task, rc);
}

void buffer_inherit_all(ovd_client *client)
{
    ovd_buffer *buffer;

    LIST_FOREACH (buffer, &client->buffers, link) {
        buffer->registering = false;
        if (buffer->kind == OVD__BUFFER_KIND__BUFFER_VMM)
            buffer->address = NULL;
    }
}

void buffer_forget(ovd_buffer *buffer)
{
    if (!buffer)
        return;
    LIST_REMOVE(buffer, link);
    destroy(buffer);
}

void buffer_destroy_all(ovd_client *client)
{
    pthread_mutex_lock(&client->lock);
    ovd_buffer *each = LIST_FIRST(&client->buffers);
    LIST_INIT(&client->buffers);
    pthread_mutex_unlock(&client->lock);

    for (ovd_buffer *next; each; each = next) {
        next = LIST_NEXT(each, link);
        destroy(each);
    }
}
