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

enum process_task {
    PROCESS_LOAD,    /* database_read, which sends the records */
    PROCESS_CHECK,   /* database_read, which does not */
    PROCESS_WRITE,   /* database_write */
    PROCESS_REPLACE, /* database_replace */
};

struct process_request {
    enum process_task task;
    char state[PATH_MAX], kind[16];
    struct folder_identity locked; /* unless it is zeros, `state` must still be this folder */
    struct rlimit file_size;       /* the parent's, which may have changed since the child began */
    uint64_t writer;
    bool set_aside;
    struct database_state database;
};

struct process_reply {
    struct error result;
    struct database_state database;
};

#define PROCESS_CHUNK_BYTES (128 << 10)

/* One end of the socket. After a failure, `failed` stays set and nothing more is moved. */
struct process_wire {
    int socket;
    /* Called each time that the socket's timeout passes, with the count so far. May be NULL. */
    bool (*keep_waiting)(unsigned timeouts);
    bool failed;
    uint32_t buffered;
    uint8_t chunk[PROCESS_CHUNK_BYTES];
};

void process_wire_send(struct process_wire *wire, const void *data, size_t size);
void process_wire_receive(struct process_wire *wire, void *data, size_t size);

void process_wire_send_record(struct process_wire *wire, const char *id, bool is_removal,
                              const void *packed, size_t size);
void process_wire_end_records(struct process_wire *wire);

/* Loads an empty table. */
void process_wire_receive_records(struct process_wire *wire, struct table *table);
