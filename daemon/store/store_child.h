/*
 * The store's child, `ovd --role store`, from its parent's side. All stores share one. It is not a
 * struct child, since it is used where there is no loop, and must outlive the others at a stop.
 */
#pragma once

#include "daemon/store/store_channel.h"

/* The child starts whenever it is needed, and ends with the last release at the latest. */
void store_child_retain(void);
void store_child_release(void);

/* From any thread. */
void store_child_end_if_idle(void);

/*
 * Blocks, and may be called from any thread. Sends `given`, and loads `found`, which may be NULL
 * for a task that gives no records. A crash of the child counts as DATABASE_DAMAGED.
 */
int store_child_call(const struct store_request *request, struct record_list given,
                     struct table *found, struct database_state *state, struct error *err);
