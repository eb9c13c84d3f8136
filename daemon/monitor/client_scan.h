/*
 * Lists the clients and the leases that they hold. Reading every ledger can take long, so a scan is
 * spread over several turns of the loop.
 */
#pragma once

#include "daemon/server/request.h"

/* All zeros is a scan that has ended and found nobody. */
struct client_scan {
    Ovd__Client **clients; /* newest first */
    size_t count;
    uint64_t next_serial;      /* of the newest client that is still to be visited */
    size_t max_each, max_left; /* holdings to list: for one client, and for all the rest */
    const struct override *override;
    const struct op_filter *pattern; /* borrowed */
};

/*
 * If `override` is NULL, begins a scan of every client that the asker may see, except the asker.
 * Otherwise, of the clients whose CUDA graphs hold that override on a class that `pattern` covers.
 */
void client_scan_begin(struct client_scan *scan, const struct server *server,
                       const struct override *override, const struct op_filter *pattern);

/* Continues the scan. True if it has not ended, in which case the request will be resumed. */
bool client_scan_awaited(struct client_scan *scan, struct request *request);

void client_scan_clear(struct client_scan *scan);
