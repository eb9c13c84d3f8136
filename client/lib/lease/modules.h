/*
 * The kernel code that this process has loaded, shared by all its clients. It is never unloaded: a
 * graph may hold it, and making sure that no stream uses it would mean waiting for the whole GPU.
 */
#pragma once

#include "client/lib/lease/lease.h"

#define MODULES_FOR_VARIANTS 1024
#define MODULES_LIMIT (MODULES_FOR_VARIANTS + 128)

struct module_source {
    const char *name; /* a variant's hash, or for a reference the op's name */
    int fd;           /* the variant's code, which stays the caller's; negative for a reference */
    const struct op *op; /* for a reference */
    bool may_load;
};

/*
 * Looks up the kernels of the lease's plan in the current context, and loads their code if need be.
 * ERR_NOT_FOUND if it is not loaded and `may_load` is false. May block, so the client's lock must
 * not be held.
 */
int modules_bind(struct lease *lease, const struct module_source *source, struct error *err);
