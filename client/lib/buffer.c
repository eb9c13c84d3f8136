#include "client/lib/buffer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "client/lib/connector.h"
#include "client/lib/exchange.h"
#include "client/lib/gpu.h"

/* ---- Registering ---- */

/* Copies the daemon's description of a new buffer. Takes *fd if the daemon allocated the memory. */
static int take_added(struct api_call *api, ovd_buffer *buffer, const Ovd__Buffer *added, int *fd)
{
    if (buffer->kind == OVD__BUFFER_KIND__BUFFER_DEVICE) {
        if (*fd < 0)
            return api_call_fail(api, ERR_PROTOCOL, "the daemon's buffer came with no descriptor");
        buffer->fd = *fd;
        *fd = -1;
    }
    buffer->kind = added->kind;
    buffer->size = added->size;
    text_copy(buffer->device, sizeof buffer->device, added->device);
    return 0;
}

static int add(struct api_call *api, struct connection *connection, void *context)
{
    ovd_buffer *buffer = context;
    Ovd__AddBuffer add_buffer = OVD__ADD_BUFFER__INIT;
    struct exchange_args args = {REQUEST(ADD_BUFFER, add_buffer, &add_buffer),
                                 .request_fd = buffer->fd};

    add_buffer.kind = buffer->kind;
    if (buffer->kind != OVD__BUFFER_KIND__BUFFER_MEMFD) {
        add_buffer.size = buffer->size;
        add_buffer.device = buffer->device;
    }

    int rc = exchange_perform(api, connection, &args);
    if (rc)
        return rc;
    if (args.reply_fd == FRAME_FD_LOST)
        rc = api_call_fail(api, ERR_LIMIT, "cannot receive the buffer: too many open files");
    else if (!buffer->connection)
        rc = take_added(api, buffer, args.reply->buffer, &args.reply_fd);
    buffer->connection = connection->serial;
    buffer->id = args.reply->buffer->id;
    if (rc)
        connection_release_later(connection, buffer->id);
    if (args.reply_fd >= 0)
        close(args.reply_fd);
    frame_free(args.reply);
    return rc;
}

int buffer_id_on(struct api_call *api, struct connection *connection, ovd_buffer *buffer,
                 uint64_t *id)
{
    int rc = 0;

    while (!rc && buffer->connection != connection->serial) {
        if (buffer->registering) {
            rc = api_call_wait(api, &api->client->changed, "a buffer to be registered again");
            continue;
        }
        buffer->registering = true;
        rc = add(api, connection, buffer);
        buffer->registering = false;
        pthread_cond_broadcast(&api->client->changed);
        if (rc < 0)
            error_format(&api->err, rc, "cannot register a buffer again: %s", api->err.message);
    }
    *id = buffer->id;
    return rc;
}

/* ---- Mapping. The GPU driver may be slow, so this is done without the lock. ---- */

static int map(struct api_call *api, const ovd_buffer *buffer, void **address)
{
    if (buffer->kind == OVD__BUFFER_KIND__BUFFER_VMM)
        return gpu_map(api, buffer->device, buffer->fd, buffer->size, address);
    *address = mmap(NULL, buffer->size, PROT_READ | PROT_WRITE, MAP_SHARED, buffer->fd, 0);
    if (*address != MAP_FAILED)
        return 0;

    int code = errno == ENOMEM ? ERR_MEMORY : ERR_SYSTEM;
    return api_call_fail(api, code, "cannot map a buffer of %" PRIu64 " bytes: %m", buffer->size);
}

static void unmap(const ovd_buffer *buffer, void *address)
{
    if (buffer->kind == OVD__BUFFER_KIND__BUFFER_VMM)
        gpu_unmap(address, buffer->size);
    else
        munmap(address, buffer->size);
}

/* Stores `offered` as the buffer's address, unless another thread was first. Gives the address. */
static void *publish_address(ovd_buffer *buffer, void *offered)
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
    struct api_call api;
    void *mine;

    if (!buffer || !address)
        return api_call_end(&api,
                            api_call_fail(&api, ERR_INVALID, "the buffer or `address` is NULL"));
    *address = publish_address(buffer, NULL);
    if (*address)
        return 0;

    int rc = map(&api, buffer, &mine);
    if (rc)
        return api_call_end(&api, rc);
    *address = publish_address(buffer, mine);
    if (*address != mine)
        unmap(buffer, mine);
    return 0;
}

/* ---- Creating ---- */

static void destroy(ovd_buffer *buffer)
{
    if (buffer->address)
        unmap(buffer, buffer->address);
    if (buffer->fd >= 0)
        close(buffer->fd);
    free(buffer);
}

static int make_memfd(struct api_call *api, ovd_buffer *buffer)
{
    buffer->fd = memfd_create("ovd-buffer", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (buffer->fd < 0)
        return api_call_fail(api, ERR_SYSTEM, "memfd_create: %m");
    if (ftruncate(buffer->fd, (off_t)buffer->size))
        return api_call_fail(api, ERR_LIMIT, "cannot make a buffer of %" PRIu64 " bytes: %m",
                             buffer->size);
    if (fcntl(buffer->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW))
        return api_call_fail(api, ERR_SYSTEM, "cannot seal a memfd: %m");
    return 0;
}

static int copy_descriptor(struct api_call *api, ovd_buffer *buffer, int fd)
{
    buffer->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (buffer->fd >= 0)
        return 0;

    int code = errno == EBADF ? ERR_INVALID : ERR_SYSTEM;
    return api_call_fail(api, code, "cannot use descriptor %d: %m", fd);
}

struct buffer_spec {
    Ovd__BufferKind kind;
    const char *device;
    uint64_t size;
    const int *fd; /* the caller's own memory, or NULL */
};

static int prepare(struct api_call *api, ovd_buffer *buffer, const struct buffer_spec *spec)
{
    const char *device = spec->device ? spec->device : "";

    *buffer = (ovd_buffer){.client = api->client, .kind = spec->kind, .fd = -1, .size = spec->size};
    if (strlen(device) >= sizeof buffer->device)
        return api_call_fail(api, ERR_NOT_FOUND, "no device '%s'", device);
    text_copy(buffer->device, sizeof buffer->device, device);
    if (spec->fd)
        return copy_descriptor(api, buffer, *spec->fd);
    return spec->kind == OVD__BUFFER_KIND__BUFFER_MEMFD ? make_memfd(api, buffer) : 0;
}

static int create(ovd_client *client, struct buffer_spec spec, int timeout_ms, ovd_buffer **out)
{
    struct api_call api;

    if (!out)
        return api_call_end(&api,
                            api_call_fail(&api, ERR_INVALID, "the place for the buffer is NULL"));
    *out = NULL;

    int rc = api_call_begin(&api, client, timeout_ms);
    if (rc)
        return api_call_end(&api, rc);

    ovd_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return api_call_end(&api, api_call_fail(&api, ERR_MEMORY, "no memory for a buffer"));
    rc = prepare(&api, buffer, &spec);
    if (!rc)
        rc = connector_perform(&api, add, buffer);
    if (rc) {
        destroy(buffer);
        return api_call_end(&api, rc);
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
    struct buffer_spec spec = {.kind = OVD__BUFFER_KIND__BUFFER_MEMFD, .size = size};

    return create(client, spec, timeout_ms, buffer);
}

int ovd_buffer_register_memfd(ovd_client *client, int fd, int timeout_ms, ovd_buffer **buffer)
{
    struct buffer_spec spec = {.kind = OVD__BUFFER_KIND__BUFFER_MEMFD, .fd = &fd};

    return create(client, spec, timeout_ms, buffer);
}

int ovd_buffer_create_device(ovd_client *client, const char *device, uint64_t size, int timeout_ms,
                             ovd_buffer **buffer)
{
    struct buffer_spec spec = {OVD__BUFFER_KIND__BUFFER_DEVICE, device, size, NULL};

    return create(client, spec, timeout_ms, buffer);
}

int ovd_buffer_register_vmm(ovd_client *client, const char *device, int fd, uint64_t size,
                            int timeout_ms, ovd_buffer **buffer)
{
    struct buffer_spec spec = {OVD__BUFFER_KIND__BUFFER_VMM, device, size, &fd};

    return create(client, spec, timeout_ms, buffer);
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

/* Only the current connection needs a request. The daemon releases an ended one's buffers. */
static int unregister(struct api_call *api, const ovd_buffer *buffer)
{
    struct connection *connection = api->client->current;
    Ovd__ReleaseBuffer release = OVD__RELEASE_BUFFER__INIT;
    struct exchange_args args = {REQUEST(RELEASE_BUFFER, release_buffer, &release),
                                 .request_fd = -1};

    if (!connection || connection->serial != buffer->connection)
        return 0;
    release.id = buffer->id;

    int rc = exchange_perform(api, connection_hold(connection), &args);
    connection_drop(connection);
    frame_free(args.reply);
    return rc == CONNECTION_RETIRED || rc == ERR_DISCONNECTED ? 0 : rc;
}

int ovd_buffer_release(ovd_buffer *buffer, int timeout_ms)
{
    if (!buffer)
        return 0;

    ovd_client *client = buffer->client;
    struct api_call api;
    int rc = api_call_begin(&api, client, timeout_ms);

    pthread_mutex_lock(&client->lock);
    LIST_REMOVE(buffer, link);
    if (!rc) {
        rc = unregister(&api, buffer);
    } else if (client->current && client->current->serial == buffer->connection) {
        struct connection *connection = connection_hold(client->current);
        connection_release_later(connection, buffer->id);
        connection_drop(connection);
    }
    pthread_mutex_unlock(&client->lock);
    destroy(buffer);
    return api_call_end(&api, rc);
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
