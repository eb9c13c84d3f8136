/* A client's state for ovd_dispatch, which is under the client's lock. */
#pragma once

#include "client/lib/client.h"
#include "client/lib/lease/cache.h"
#include "client/lib/lease/daemon_liveness.h"
#include "client/lib/lease/fault_log.h"
#include "client/lib/lease/holdings.h"
#include "client/lib/lease/watcher.h"

#define ISOLATED_SPARE_BUFFERS 16

struct client_leases {
    struct lru_table cache;
    struct holdings holdings;
    struct daemon_liveness liveness;
    struct fault_log fault_log;
    struct watcher watcher;
    ovd_buffer *spares[ISOLATED_SPARE_BUFFERS]; /* idle staging buffers; any may be NULL */
};

/* `lock` is the client's. */
struct client_leases *client_leases_create(pthread_mutex_t *lock);
void client_leases_destroy(struct client_leases *leases); /* accepts NULL */

/* In a forked child: gives it a ledger of its own. It keeps the host leases and drops the GPU's. */
void client_leases_inherit(struct client_leases *leases);

enum lease_validity {
    LEASE_VOID,        /* it must not serve */
    LEASE_RECHECK_DUE, /* it may serve, but the daemon may have something better */
    LEASE_CURRENT,
};

/* `lease` may be NULL. `flags` are the call's. */
enum lease_validity client_leases_validity(ovd_client *client, const struct lease *lease,
                                           uint64_t flags, uint64_t now_ns);

/* The list holds each of its leases, until client_leases_drop_list. */
struct lease_list {
    struct lease **leases;
    size_t count;
};

/*
 * Lists the cached leases that `wanted` picks, least recently used first, so that the caller can
 * work on them without the lock. Takes the lock itself.
 */
int client_leases_select(struct api_call *api,
                         bool (*wanted)(ovd_client *client, const struct lease *lease),
                         struct lease_list *list);
void client_leases_drop_list(struct lease_list *list);
