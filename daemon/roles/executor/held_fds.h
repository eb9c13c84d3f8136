/*
 * The executor's copies of the supervisor's shared fds, by id. Each is mapped or loaded when a task
 * first needs it.
 */
#pragma once

#include "daemon/roles/backend/backend.h"

struct held_fd {
    uint64_t id;
    enum shared_fd_kind kind;
    int fd;
    uint64_t size;
    void *address; /* the mapping or the loaded code; NULL until first use */
};

/* Takes ownership of `fd`. False if the message is invalid. */
bool held_fds_add(const Ovd__ShareFd *message, int fd);
void held_fds_remove(const struct executor_backend *backend, uint64_t id);

/* Finds a descriptor by its id, and maps or loads it if this is its first use. */
int held_fds_use(const struct executor_backend *backend, uint64_t id, const struct held_fd **used,
                 Ovd__ChildVerdict *verdict, struct error *err);
