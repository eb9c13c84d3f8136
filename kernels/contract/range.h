/* A range of whole numbers, and its text: "64", "65..128", "4096..", "..64" or "512../128". */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define RANGE_TEXT_BYTES 64

/* Both ends are included. An open end is 0 or INT64_MAX. */
struct value_range {
    int64_t min, max, multiple_of;
};

/* The number after a slash is `multiple_of`. A range that holds no number is an error. */
int range_parse(const char *text, struct value_range *range, struct error *err);

/* Returns `out`. */
char *range_format(const struct value_range *range, char out[RANGE_TEXT_BYTES]);

bool range_has(const struct value_range *range, int64_t value);

/* The largest multiple that is at most `max`. It is in the range unless the range is empty. */
int64_t range_last(const struct value_range *range);

/* The number to use for a range: its largest, or if it has no upper end, its smallest above 0. */
int64_t range_representative(const struct value_range *range);
