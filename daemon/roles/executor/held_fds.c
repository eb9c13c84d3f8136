#include "daemon/roles/executor/held_fds.h"

#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/alloc.h"

static void *tree;

static int compare(const void *a, const void *b)
{
    uint64_t first = ((const struct holding *)a)->id, second = ((const struct holding *)b)->id;

    return (first > second) - (first < second);
}

static struct holding *find(uint64_t id)
{
    struct holding **node = tfind(&(struct holding){.id = id}, &tree, compare);

    return node ? *node : NULL;
}

bool holdings_add(const Ovd__Lend *loan, int fd)
{
    if (fd < 0 || loan->kind < SHARED_FD_HOST_MEMORY || loan->kind > SHARED_FD_CLIENT_SOCKET ||
        find(loan->id))
        return false;

    struct holding *holding = alloc_zeroed(1, sizeof *holding);
    *holding = (struct holding){loan->id, loan->kind, fd, loan->size};
    return tsearch(holding, &tree, compare) != NULL;
}

void holdings_remove(const struct executor_backend *backend, uint64_t id)
{
    struct holding *holding = find(id);

    if (!holding)
        return;
    tdelete(holding, &tree, compare);
    if (!holding->address)
        close(holding->fd);
    else if (holding->kind == SHARED_FD_CODE)
        backend->unload(holding->fd, holding->address);
    else if (holding->kind == SHARED_FD_DEVICE_MEMORY)
        backend->unmap(holding->address, holding->size);
    else
        munmap(holding->address, holding->size);
    free(holding);
}

static int map(const struct executor_backend *backend, const struct holding *holding,
               void **address, struct error *err)
{
    if (holding->kind == SHARED_FD_DEVICE_MEMORY) {
        int rc = backend->map(holding->fd, holding->size, address, err);
        if (rc == ERR_DEVICE)
            return error_set(err, ERR_INVALID,
                             "not a whole VMM allocation of %llu bytes on this device: %s",
                             (unsigned long long)holding->size, err->message);
        return rc;
    }
    *address = mmap(NULL, holding->size, PROT_READ | PROT_WRITE, MAP_SHARED, holding->fd, 0);
    return *address == MAP_FAILED ? error_set(err, ERR_SYSTEM, "cannot map a buffer: %m") : 0;
}

int holdings_use(const struct executor_backend *backend, uint64_t id, const struct holding **used,
                 Ovd__ChildVerdict *verdict, struct error *err)
{
    struct holding *holding = find(id);
    void *address = NULL;
    int rc;

    *verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
    if (!holding)
        return error_set(err, ERR_PROTOCOL, "a task names a loan that was never made");
    *used = holding;
    if (holding->address)
        return 0;
    if (holding->kind == SHARED_FD_CODE) {
        executor_mark(PHASE_LOADING);
        rc = backend->load(holding->fd, &address, verdict, err);
        executor_mark(PHASE_OTHER);
    } else {
        rc = map(backend, holding, &address, err);
        if (!rc)
            close(holding->fd);
    }
    holding->address = rc ? NULL : address;
    return rc;
}
