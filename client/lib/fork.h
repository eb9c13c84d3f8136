/* Keeps clients usable in a forked child. Call neither function with a client's lock held. */
#pragma once

#include "client/lib/client.h"

/* Even if this fails, the caller must call fork_unregister. */
int fork_register(ovd_client *client, struct error *err);
void fork_unregister(ovd_client *client);
