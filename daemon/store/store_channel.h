/*
 * The protocol between the supervisor and the store's child. Both run the same binary, so structs
 * are sent as raw bytes.
 *
 * The parent sends a request and then records. The child sends records and then a reply. Records go
 * in chunks, each preceded by its length, and a length of 0 ends them. So a store of any size can
 * be sent without passing a descriptor.
 */
#pragma once

#include <limits.h>
#include <sys/resource.h>

#include "daemon/store/database.h"
#include "daemon/store/state_lock.h"

enum store_task {
    STORE_TASK_LOAD,    /* database_read, and send the records */
    STORE_TASK_CHECK,   /* database_read, without sending the records */
    STORE_TASK_WRITE,   /* database_write */
    STORE_TASK_REPLACE, /* database_replace */
};

struct store_request {
    enum store_task task;
    char state[PATH_MAX], kind[16];
    struct folder_identity locked; /* unless zeroed, the folder that `state` must still name */
    struct rlimit file_size;       /* the parent's RLIMIT_FSIZE, which can change at any time */
    uint64_t writer;
    bool set_aside;
    struct database_state database;
};

struct store_reply {
    struct error result;
    struct database_state database;
};

#define STORE_CHANNEL_CHUNK_BYTES (128 << 10)

/* One end of the socket. After a failure, `failed` stays set and later calls do nothing. */
struct store_channel {
    int socket;
    /* Gets the count of timeouts so far, after each. Returns false to give up. May be NULL. */
    bool (*keep_waiting)(unsigned timeouts);
    bool failed;
    uint32_t buffered;
    uint8_t chunk[STORE_CHANNEL_CHUNK_BYTES];
};

void store_channel_send(struct store_channel *channel, const void *data, size_t size);
void store_channel_receive(struct store_channel *channel, void *data, size_t size);

void store_channel_send_record(struct store_channel *channel, const char *id, bool is_removal,
                               const void *packed, size_t size);
void store_channel_end_records(struct store_channel *channel);

/* Receives records into `table`, which must be empty. */
void store_channel_receive_records(struct store_channel *channel, struct table *table);
