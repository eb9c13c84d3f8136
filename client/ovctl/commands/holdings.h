/* Splits each client's `holdings` into the two lists that ovctl shows: `leases` and `captured`. */
#pragma once

#include <jansson.h>

/* `clients` is a reply's list, as JSON. Returns a new list, with the oldest client first. */
json_t *holdings_split(const json_t *clients);
