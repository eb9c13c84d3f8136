/*
 * Messages of one type on disk, in LMDB. Format 1: the key "~format" holds "1", and every other
 * key is an id, with a message of ovd.proto as its value.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "ovd.pb-c.h"

#define DENIAL_ID_BYTES 17
#define ID_MIN_PREFIX_DIGITS 4 /* of the start of an id, where it names something to remove */

struct database;

/* `packed` is NULL for a removal. */
struct record {
    char id[DENIAL_ID_BYTES];
    uint8_t *packed;
    size_t size;
};

bool database_is_id(const char *text);

/*
 * A database of a later format is refused untouched. ERR_LIMIT means that there is none yet, and no
 * room to make one. Read-only, ERR_NOT_FOUND means that there is none.
 */
int database_open(const char *folder, bool writable, struct database **opened, struct error *err);
void database_close(struct database *database);

/* Readers never wait. The caller frees the message with frame_free. NULL if there is none. */
void *database_get(struct database *database, const ProtobufCMessageDescriptor *type,
                   const char *id);

/* The first id that is not before `from`. */
bool database_seek(struct database *database, const char *from, char id[DENIAL_ID_BYTES]);

/* All or nothing, and synced. Blocks, and may run on another thread than the readers. */
int database_write(struct database *database, const struct record *records, size_t count,
                   struct error *err);
