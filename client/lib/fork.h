/* Keeps clients usable in a forked child. Neither function may be called with a client's lock. */
#pragma once

#include "client/lib/client.h"

/* Even if this fails, the client needs fork_unwatch. */
int fork_watch(ovd_client *client, struct error *err);
void fork_unwatch(ovd_client *client);
