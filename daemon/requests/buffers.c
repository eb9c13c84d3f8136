/* Requests to add and release buffers. */
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/units.h"
#include "daemon/requests/handlers.h"

#define DEVICE_LIMIT_BYTES (UINT64_C(1) << 44)
#define MAX_INTERRUPTIONS 3

/* A request for device memory, which an executor must allocate or check that it can map. */
struct add_request {
    struct request request;
    struct job job;
    struct executor *executor;
    size_t slot;
    bool allocate;
    int interruptions;
};

int buffers_release(struct incoming *in, struct error *err)
{
    Ovd__Empty done = OVD__EMPTY__INIT;
    uint64_t id = in->message->release_buffer->id;
    struct buffer *buffer;
    int rc = buffer_get(in->client->buffers, id, &buffer, err);

    if (rc)
        return rc;
    /*
     * Free the backup memory too: a job releases a large buffer after each isolated call, and may
     * need that GPU memory next.
     */
    if (buffer->memory.kind == SHARED_FD_DEVICE_MEMORY)
        backup_memory_trim(
            &in->client->server->dispatcher->executors[buffer->device->index].backup_memory);
    buffer_empty_slot(in->client->buffers, id % BUFFER_SLOTS);
    buffer_put(buffer);
    client_reply(in->client, in->message->id, REPLY(DONE, done, &done), -1);
    return 0;
}

static int check_size(uint64_t size, enum shared_fd_kind kind, struct error *err)
{
    uint64_t limit = kind == SHARED_FD_DEVICE_MEMORY
                         ? DEVICE_LIMIT_BYTES
                         : (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)getpagesize();

    if (size == 0)
        return error_set(err, ERR_INVALID, "a buffer must not be empty");
    if (size > limit)
        return error_set(err, ERR_LIMIT,
                         "a buffer of %" PRIu64 " bytes is over the limit of %" PRIu64, size,
                         limit);
    return 0;
}

static int check_total(const struct client *client, uint64_t size, struct error *err)
{
    uint64_t limit = client->server->client_memory_bytes, held = 0;
    char text[UNITS_TEXT_BYTES];

    for (size_t slot = 0; slot < BUFFER_SLOTS; slot++)
        held += client->buffers[slot] ? client->buffers[slot]->memory.size : 0;
    if (held + size <= limit)
        return 0;
    return error_set(err, ERR_LIMIT,
                     "a client's buffers may hold %s (--client-memory): this one has %" PRIu64
                     " bytes, and asks for %" PRIu64 " more",
                     units_format_size(limit, text), held, size);
}

/* A file that could shrink, or that lives on huge pages, could SIGBUS the executor. */
static int check_memfd(int fd, uint64_t *size, struct error *err)
{
    if (file_check_memfd(fd, size, err))
        return ERR_INVALID;
    if (fcntl(fd, F_GET_SEALS) & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE) ||
        (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDWR)
        return error_set(err, ERR_INVALID, "the memfd is not open for both reading and writing");
    return check_size(*size, SHARED_FD_HOST_MEMORY, err);
}

static int check_vmm(int fd, enum backend backend, struct error *err)
{
    struct stat info;

    if (backend != BACKEND_CUDA)
        return error_set(err, ERR_UNSUPPORTED, "the host back end cannot use GPU memory");
    if (fstat(fd, &info) || !S_ISCHR(info.st_mode))
        return error_set(err, ERR_INVALID,
                         "the descriptor is not from cuMemExportToShareableHandle");
    return 0;
}

/* Sets the buffer's device and memory. Its descriptor, if there is one yet, stays in in->fd. */
static int describe(struct incoming *in, struct buffer *buffer, struct error *err)
{
    const Ovd__AddBuffer *add = in->message->add_buffer;
    const struct machine *machine = &in->client->server->dispatcher->machine;
    bool on_gpu = machine->backend == BACKEND_CUDA && add->kind != OVD__BUFFER_KIND__BUFFER_MEMFD;
    const struct device *device;

    buffer->memory =
        shared_fd_new(on_gpu ? SHARED_FD_DEVICE_MEMORY : SHARED_FD_HOST_MEMORY, -1, add->size);
    if (add->kind == OVD__BUFFER_KIND__BUFFER_MEMFD)
        return check_memfd(in->fd, &buffer->memory.size, err);
    if (add->kind != OVD__BUFFER_KIND__BUFFER_DEVICE && add->kind != OVD__BUFFER_KIND__BUFFER_VMM)
        return error_set(err, ERR_INVALID, "unknown kind of buffer %d", add->kind);
    if ((add->kind == OVD__BUFFER_KIND__BUFFER_VMM && check_vmm(in->fd, machine->backend, err)) ||
        machine_find_device(machine, add->device, &device, err) ||
        check_size(add->size, buffer->memory.kind, err))
        return err->code;
    buffer->device = on_gpu ? device : NULL;
    if (on_gpu)
        return 0;
    in->fd = file_of_zeros(add->size, err);
    if (in->fd >= 0)
        in->fd = client_keep_descriptor(in->fd, err);
    return in->fd < 0 ? err->code : 0;
}

/* Makes the buffer usable in calls, and describes it for the reply. */
static Ovd__Buffer assign_id(struct client *client, size_t slot)
{
    struct buffer *buffer = client->buffers[slot];
    Ovd__Buffer message = OVD__BUFFER__INIT;
    struct stat info;

    buffer->id = buffer->memory.id * BUFFER_SLOTS + slot;
    buffer->identity =
        !buffer->device && fstat(buffer->memory.fd, &info) == 0 ? info.st_ino : ~buffer->id;
    message.id = buffer->id;
    message.size = buffer->memory.size;
    message.kind = buffer->device ? OVD__BUFFER_KIND__BUFFER_VMM : OVD__BUFFER_KIND__BUFFER_MEMFD;
    if (buffer->device)
        message.device = (char *)buffer->device->name;
    return message;
}

static void prepare(struct job *job, struct assignment *assignment)
{
    struct add_request *adding = CONTAINER_OF(job, struct add_request, job);
    struct shared_fd *memory = &adding->request.client->buffers[adding->slot]->memory;

    assignment->task.kind = adding->allocate ? TASK_ALLOCATE : TASK_MAP;
    assignment->task.size = memory->size;
    assignment->task.shared_fd = memory->id;
    assignment->shared_fds[0] = memory;
    assignment->shared_fd_count = !adding->allocate;
}

static void resume(struct request *request)
{
    struct add_request *adding = (struct add_request *)request;

    if (adding->job.state != JOB_QUEUED)
        return;
    if (request_is_abandoned(request)) {
        executor_cancel(adding->executor, &adding->job);
        request_fail_late(request);
        buffer_empty_slot(request->client->buffers, adding->slot);
    } else {
        request_wait(request, CLOCK_NEVER);
    }
}

static void finished(struct job *job, const struct job_result *result)
{
    struct add_request *adding = CONTAINER_OF(job, struct add_request, job);
    struct client *client = adding->request.client;
    struct shared_fd *memory = &client->buffers[adding->slot]->memory;
    struct error err;

    if (result->end == JOB_INTERRUPTED && ++adding->interruptions < MAX_INTERRUPTIONS) {
        executor_submit(adding->executor, job, true);
        dispatcher_wake(client->server->dispatcher);
    } else if (result->end != JOB_DONE) {
        buffer_empty_slot(client->buffers, adding->slot);
        request_fail(&adding->request, &result->error);
    } else if (adding->allocate && (memory->fd = client_keep_descriptor(result->fd, &err)) < 0) {
        buffer_empty_slot(client->buffers, adding->slot);
        request_fail(&adding->request, &err);
    } else {
        if (adding->allocate)
            memory->size = result->size;

        Ovd__Buffer message = assign_id(client, adding->slot);
        if (!request_reply(&adding->request, REPLY(BUFFER, buffer, &message),
                           adding->allocate ? memory->fd : -1))
            buffer_empty_slot(client->buffers, adding->slot);
    }
}

static void ask_executor(const struct incoming *in, size_t slot, bool allocate)
{
    static const struct request_kind KIND = {sizeof(struct add_request), resume};
    struct add_request *adding = request_new(in, &KIND);

    adding->job = (struct job){.owner = in->client, .prepare = prepare, .finished = finished};
    adding->executor =
        &in->client->server->dispatcher->executors[in->client->buffers[slot]->device->index];
    adding->slot = slot;
    adding->allocate = allocate;
    request_wait(&adding->request, CLOCK_NEVER);
    executor_submit(adding->executor, &adding->job, false);
}

int buffers_add(struct incoming *in, struct error *err)
{
    struct client *client = in->client;
    struct buffer buffer = {.dispatcher = client->server->dispatcher, .references = 1};
    bool allocate = in->message->add_buffer->kind == OVD__BUFFER_KIND__BUFFER_DEVICE;
    size_t slot = 0;

    while (slot < BUFFER_SLOTS && client->buffers[slot])
        slot++;
    if (slot == BUFFER_SLOTS)
        return error_set(err, ERR_LIMIT, "a client may have %d buffers", BUFFER_SLOTS);

    int rc = describe(in, &buffer, err);
    if (!rc)
        rc = check_total(client, buffer.memory.size, err);
    if (rc)
        return rc;
    buffer.memory.fd = in->fd;
    in->fd = -1;
    client->buffers[slot] = memcpy(alloc_zeroed(1, sizeof buffer), &buffer, sizeof buffer);
    buffer.dispatcher->buffer_count++;
    if (buffer.device) {
        ask_executor(in, slot, allocate);
    } else {
        Ovd__Buffer message = assign_id(client, slot);
        if (!client_reply(client, in->message->id, REPLY(BUFFER, buffer, &message),
                          allocate ? buffer.memory.fd : -1))
            buffer_empty_slot(client->buffers, slot);
    }
    return 0;
}
