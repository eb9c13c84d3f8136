/*
 * Between the supervisor and the store's child. Both are one binary, so structs travel as bytes.
 * A request is followed by records, and a reply comes after records. Records travel in chunks, each
 * after its length, and a length of 0 ends them. So a store of any size needs no descriptor.
 */
#pragma once

#include <limits.h>
#include <sys/resource.h>

#include "daemon/store/database.h"
#include "daemon/store/state_lock.h"

enum store_task {
    STORE_TASK_LOAD,    /* database_read, which sends the records */
    STORE_TASK_CHECK,   /* database_read, which does not */
    STORE_TASK_WRITE,   /* database_write */
    STORE_TASK_REPLACE, /* database_replace */
};

struct store_request {
    enum store_task task;
    char state[PATH_MAX], kind[16];
    struct folder_identity locked; /* unless it is zeros, `state` must still be this folder */
    struct rlimit file_size;       /* the parent's, which may have changed since the child began */
    uint64_t writer;
    bool set_aside;
    struct database_state database;
};

struct store_reply {
    struct error result;
    struct database_state database;
};

#define STORE_CHANNEL_CHUNK_BYTES (128 << 10)

/* One end of the socket. After a failure, `failed` stays set and nothing more is moved. */
struct store_channel {
    int socket;
    /* Called each time that the socket's timeout passes, with the count so far. May be NULL. */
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

/* Loads an empty table. */
void store_channel_receive_records(struct store_channel *channel, struct table *table);
