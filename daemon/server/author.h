/* Who changed the denials, for their records and events. */
#pragma once

#include "daemon/server/client.h"

#define AUTHOR_BYTES 96

/* "ann (uid 0)". The name is the request's own claim, and may be empty. Returns `out`. */
char *author_describe(const struct client *client, const char *name, char out[AUTHOR_BYTES]);
