/* Clients as answers show them, with their holdings parted into `leases` and `captured`. */
#pragma once

#include <jansson.h>

/* Takes a reply's list of clients, as JSON. Returns a new reference, with the oldest first. */
json_t *holdings_view(const json_t *clients);
