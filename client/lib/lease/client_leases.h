/* All that a client keeps for ovd_dispatch, under the client's lock. */
#pragma once

#include "client/lib/client.h"
#include "client/lib/lease/cache.h"
#include "client/lib/lease/daemon_liveness.h"
#include "client/lib/lease/fault_log.h"
#include "client/lib/lease/holdings.h"

#define LESSEE_SPARE_BUFFERS 16

struct lessee {
    struct cache cache;
    struct holdings holdings;
    struct presence presence;
    struct fault_log fault_log;
    ovd_buffer *spares[LESSEE_SPARE_BUFFERS]; /* for isolated calls, and not in use; or NULL */
};

struct lessee *lessee_create(void);
void lessee_destroy(struct lessee *lessee); /* accepts NULL */

/* For a forked child, which keeps its parent's host leases. */
void lessee_inherit(struct lessee *lessee);

enum standing {
    STANDING_VOID, /* it must not serve */
    STANDING_DUE,  /* it may, but asking could give something better */
    STANDING_GOOD,
};

/* `lease` may be NULL. `flags` are the call's. */
enum standing lessee_standing(ovd_client *client, const struct lease *lease, uint64_t flags,
                              uint64_t now_ns);

/* Each lease is held. */
struct lease_list {
    struct lease **leases;
    size_t count;
};

/* The cached leases that `wanted` picks, to work on without the lock. Takes the lock itself. */
int lessee_select(struct task *task, bool (*wanted)(ovd_client *client, const struct lease *lease),
                  struct lease_list *list);
void lessee_drop_list(struct lease_list *list);
