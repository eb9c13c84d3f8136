#include "daemon/roles/executor/held_fds.h"

#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/alloc.h"
#include "daemon/roles/backend/progress.h"

static void *tree;

static int compare(const void *a, const void *b)
{
    uint64_t first = ((const struct held_fd *)a)->id, second = ((const struct held_fd *)b)->id;

    return (first > second) - (first < second);
}

static struct held_fd *find(uint64_t id)
{
    struct held_fd **node = tfind(&(struct held_fd){.id = id}, &tree, compare);

    return node ? *node : NULL;
}

bool held_fds_add(const Ovd__ShareFd *message, int fd)
{
    if (fd < 0 || message->kind < SHARED_FD_HOST_MEMORY ||
        message->kind > SHARED_FD_CLIENT_SOCKET || find(message->id))
        return false;

    struct held_fd *held = alloc_zeroed(1, sizeof *held);
    *held = (struct held_fd){message->id, message->kind, fd, message->size};
    return tsearch(held, &tree, compare) != NULL;
}

void held_fds_remove(const struct executor_backend *backend, uint64_t id)
{
    struct held_fd *held = find(id);

    if (!held)
        return;
    tdelete(held, &tree, compare);
    if (!held->address)
        close(held->fd);
    else if (held->kind == SHARED_FD_CODE)
        backend->unload(held->fd, held->address);
    else if (held->kind == SHARED_FD_DEVICE_MEMORY)
        backend->unmap(held->address, held->size);
    else
        munmap(held->address, held->size);
    free(held);
}

static int map(const struct executor_backend *backend, const struct held_fd *held, void **address,
               struct error *err)
{
    if (held->kind == SHARED_FD_DEVICE_MEMORY) {
        int rc = backend->map(held->fd, held->size, address, err);
        if (rc == ERR_DEVICE)
            return error_set(err, ERR_INVALID,
                             "not a whole VMM allocation of %llu bytes on this device: %s",
                             (unsigned long long)held->size, err->message);
        return rc;
    }
    *address = mmap(NULL, held->size, PROT_READ | PROT_WRITE, MAP_SHARED, held->fd, 0);
    return *address == MAP_FAILED ? error_set(err, ERR_SYSTEM, "cannot map a buffer: %m") : 0;
}

int held_fds_use(const struct executor_backend *backend, uint64_t id, const struct held_fd **used,
                 Ovd__ChildVerdict *verdict, struct error *err)
{
    struct held_fd *held = find(id);
    void *address = NULL;
    int rc;

    *verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
    if (!held)
        return error_set(err, ERR_PROTOCOL, "a task names a descriptor that was never shared");
    *used = held;
    if (held->address)
        return 0;
    if (held->kind == SHARED_FD_CODE) {
        progress_mark(PHASE_LOADING);
        rc = backend->load(held->fd, &address, verdict, err);
        progress_mark(PHASE_OTHER);
    } else {
        rc = map(backend, held, &address, err);
        if (!rc)
            close(held->fd);
    }
    held->address = rc ? NULL : address;
    return rc;
}
