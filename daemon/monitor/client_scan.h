/* Who is connected and what they hold, gathered from the ledgers over several turns of the loop. */
#pragma once

#include "daemon/server/request.h"

/* All zeros is a census that has ended, and found nobody. */
struct census {
    Ovd__Client **clients; /* newest first */
    size_t count;
    uint64_t next_serial; /* of the newest client that is still to be visited */
    size_t share, room;   /* of holdings: for one client, and for all that are left */
    const struct override *override;
    const struct op_filter *pattern; /* borrowed */
};

/* Of every client that the asker may see, but itself. */
void census_begin(struct census *census, const struct daemon *daemon);

/* Of the clients whose graphs hold this override's kernel for a class that the pattern reaches. */
void census_begin_holders(struct census *census, const struct daemon *daemon,
                          const struct override *override, const struct op_filter *pattern);

/* Takes it further. True if it has not ended, and the request will be resumed to call again. */
bool census_awaited(struct census *census, struct request *request);

void census_clear(struct census *census);
