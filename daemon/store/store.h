/*
 * A store: protobuf messages by id, all held in memory. A change is visible at once, and a worker
 * thread has the store's child write it to disk, retrying if that fails. Once a store is open,
 * nothing that happens to its files changes what it holds.
 */
#pragma once

#include <uv.h>

#include "daemon/store/database.h"

struct store;

/*
 * Loads a store, and changes nothing on disk. `written` runs after each attempt to write.
 *
 * If `loop` is NULL, the store is read-only, and ERR_NOT_FOUND means that it does not exist. With a
 * loop, a missing store opens empty, and so does a damaged one of a rebuildable kind.
 *
 * This runs the current program again as the store's child, so main() must handle `--role`.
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

/* Rejects a store as damaged. Returns an error whose message gives `why`, and advice. */
int store_refuse(const struct store *store, const char *why, struct error *err);

/*
 * Creates, migrates or repairs the store's files before it returns. From then on they are checked
 * every few seconds and at store_close, and rewritten if they are damaged or missing.
 */
void store_watch(struct store *store);

/* Runs the loop until a last write has been tried, then frees the store. Accepts NULL. */
void store_close(struct store *store);

/*
 * store_next gives the first message whose id begins with `prefix` and follows `after`. Both give
 * NULL if there is none. The caller frees the message with frame_free.
 */
void *store_get(struct store *store, const char *id);
void *store_next(struct store *store, const char *prefix, const char *after);

/* Advances `id` to the next stored id. Start with "". Returns false after the last. */
bool store_next_id(struct store *store, char id[STORE_ID_BYTES]);

/* Calls `visit` with every packed message, in no set order. `visit` must not use the store. */
typedef void store_visitor(void *context, const char *id, const uint8_t *packed, size_t size);
void store_visit(struct store *store, store_visitor *visit, void *context);

/* An urgent change is written at once. Others, such as hit counts, may wait a few seconds. */
void store_put(struct store *store, const char *id, const ProtobufCMessage *message, bool urgent);
void store_remove(struct store *store, const char *id, bool urgent);

/*
 * While an urgent change awaits its first write, returns the time until which a reply should wait
 * for it. Returns 0 if there is no such change, or if that time has passed.
 */
uint64_t store_busy_until_ns(const struct store *store);

/* Why changes are not reaching the disk, or NULL. */
const char *store_problem(const struct store *store);
