/* The loans that an executor holds. Each is mapped or loaded when a task first needs it. */
#pragma once

#include "daemon/roles/backend/backend.h"

struct holding {
    uint64_t id;
    enum shared_fd_kind kind;
    int fd;
    uint64_t size;
    void *address; /* the mapping or the loaded code; NULL until first use */
};

/* Takes `fd`. False if the loan makes no sense. */
bool holdings_add(const Ovd__Lend *loan, int fd);
void holdings_remove(const struct executor_backend *backend, uint64_t id);

int holdings_use(const struct executor_backend *backend, uint64_t id, const struct holding **used,
                 Ovd__ChildVerdict *verdict, struct error *err);
