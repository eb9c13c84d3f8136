/* All that a client keeps for ovd_dispatch, under the client's lock. */
#pragma once

#include "client/lib/client.h"
#include "client/lib/lease/cache.h"
#include "client/lib/lease/holdings.h"
#include "client/lib/lease/presence.h"

#define LESSEE_SPARE_BUFFERS 16

struct lessee {
    struct cache cache;
    struct holdings holdings;
    struct presence presence;
    ovd_buffer *spares[LESSEE_SPARE_BUFFERS]; /* for isolated calls, and not in use; or NULL */
};

struct lessee *lessee_create(void);
void lessee_destroy(struct lessee *lessee); /* accepts NULL */

/* For a forked child, which keeps its parent's host leases. */
void lessee_inherit(struct lessee *lessee);
