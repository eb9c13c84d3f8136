/*
 * The parent's side of the store's child, `ovd --role store`. All stores share one child. It is not
 * a struct child, because it is also used without an event loop, and must outlive the other
 * children at shutdown.
 */
#pragma once

#include "daemon/store/store_channel.h"

/* Count the child's users. The child starts on demand, and the last release kills it. */
void store_child_retain(void);
void store_child_release(void);

/* Kills the child if it has been idle for a while. Any thread may call this. */
void store_child_end_if_idle(void);

/*
 * Sends a request and the records `given`, and waits for the reply. Loads the reply's records into
 * `found`, unless that is NULL. A crash of the child is reported as DATABASE_DAMAGED. Any thread
 * may call this.
 */
int store_child_call(const struct store_request *request, struct record_list given,
                     struct table *found, struct database_state *state, struct error *err);
