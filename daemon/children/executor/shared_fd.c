#include "daemon/children/executor/shared_fd.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"

#define SLOW_CLOSE_BYTES (1 << 20)

static unsigned code_count;

unsigned shared_fd_code_count(void)
{
    return code_count;
}

struct shared_fd shared_fd_new(enum shared_fd_kind kind, int fd, uint64_t size)
{
    static uint64_t last_id;

    code_count += kind == SHARED_FD_CODE;
    return (struct shared_fd){++last_id, kind, fd, size};
}

static void on_closed(uv_fs_t *request)
{
    free(request);
}

void shared_fd_close(struct shared_fd *shared, uv_loop_t *loop)
{
    code_count -= shared->kind == SHARED_FD_CODE;
    /* The last close frees the memory, which for a large buffer takes long. */
    if (shared->size < SLOW_CLOSE_BYTES)
        close(shared->fd);
    else
        uv_fs_close(loop, alloc_zeroed(1, sizeof(uv_fs_t)), shared->fd, on_closed);
    shared->fd = -1;
}
