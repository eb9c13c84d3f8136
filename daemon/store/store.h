/*
 * Messages by id, all held in memory. A change shows at once and reaches the disk from another
 * thread. One that cannot be written is tried again. After the start, nothing that happens to the
 * files changes what a store holds.
 */
#pragma once

#include <uv.h>

#include "daemon/store/database.h"

struct store;

/*
 * Changes nothing on disk. `written` runs after each attempt to write. With no loop the store is
 * read-only, and ERR_NOT_FOUND means that there is none. With one, a rebuildable store that is
 * damaged opens empty. The program's main() must pass `--role` on to roles_play.
 */
int store_open(uv_loop_t *loop, const char *state, const struct store_kind *kind,
               void (*written)(void *context), void *context, struct store **opened,
               struct error *err);

/* What store_open found on disk. */
enum store_found {
    STORE_FOUND_NO_FOLDER,
    STORE_FOUND_NO_DATABASE,
    STORE_FOUND_NO_RECORDS,
    STORE_FOUND_USED, /* records, or a damaged database */
};

enum store_found store_found(const struct store *store);

/* For a store that must not be used as it was found. Fails, with `why` and advice. */
int store_refuse(const struct store *store, const char *why, struct error *err);

/*
 * Makes, migrates or repairs the store's files before it returns. From then on they are checked
 * every few seconds and at the close, and written anew if they are damaged or gone.
 */
void store_watch(struct store *store);

/* Runs the loop until a last write has been tried, then frees the store. Accepts NULL. */
void store_close(struct store *store);

/* The caller frees these with frame_free. NULL if there is none. */
void *store_get(struct store *store, const char *id);
void *store_next(struct store *store, const char *prefix, const char *after);

/* Steps from `id`, or from "", to the next. */
bool store_next_id(struct store *store, char id[DENIAL_ID_BYTES]);

/* Gives every message as it is packed, in no set order. `visit` must not use the store. */
typedef void store_visitor(void *context, const char *id, const uint8_t *packed, size_t size);
void store_visit(struct store *store, store_visitor *visit, void *context);

/* A change that is not urgent, such as a hit count, may wait some seconds. */
void store_put(struct store *store, const char *id, const ProtobufCMessage *message, bool urgent);
void store_remove(struct store *store, const char *id, bool urgent);

/*
 * While an urgent change awaits its first write, the time until which a reply should wait for it.
 * Otherwise 0, as it is when the disk has kept us waiting too long.
 */
uint64_t store_busy_until_ns(const struct store *store);

/* Why changes are not reaching the disk, or NULL. */
const char *store_problem(const struct store *store);
