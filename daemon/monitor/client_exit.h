/* Clients that died inside a host kernel: each is reported unless something else ended it. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

struct client;
struct daemon;
struct records;

/* Those whose cause is not known yet. It starts as zeros. */
struct deaths {
    LIST_HEAD(, death) pending;
    unsigned count;
    uv_timer_t timer;
};

void deaths_start(struct daemon *daemon);

/* For a client that has closed its socket with its token in the ledger. Ends its fault file. */
void deaths_add(struct client *client, const struct records *records);

/* Settles those whose cause can be known by now and, once the daemon is stopping, all the rest. */
void deaths_settle(struct daemon *daemon);
