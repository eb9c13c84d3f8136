/* A date, or a date and a time, as YAML and RFC 3339 write them. */
#pragma once

#include <stdint.h>

#include "base/error.h"

#define TIMESTAMP_TEXT_BYTES 40

/* Gives seconds since 1970. Without a zone it is in UTC, and a date alone is its first second. */
int timestamp_parse(const char *text, int64_t *seconds, struct error *err);

/* In UTC. Returns `out`. */
char *timestamp_format(int64_t seconds, char out[TIMESTAMP_TEXT_BYTES]);
