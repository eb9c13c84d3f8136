/* Parses and formats counts, durations, sizes, percentages and dates, as people type them. */
#pragma once

#include <stdint.h>

#include "base/error.h"

#define UNITS_TEXT_BYTES 32
#define UNITS_WHOLE_PPM 1000000

/* Parses a non-negative decimal integer. `_` may separate digits. */
int units_parse_count(const char *text, int64_t *count, struct error *err);

/*
 * Parses a positive number, which may have a fraction, followed by ms, s, m, h or d. Case is
 * ignored, and a space may come before the unit.
 */
int units_parse_duration(const char *text, uint64_t *ms, struct error *err);

/* Parses a size in the same way: B, KiB, MiB, GiB, TiB (or Ki, Mi, ...), or kB, MB, GB, TB. */
int units_parse_size(const char *text, uint64_t *bytes, struct error *err);

/* Parses a percentage from 0% to 100% into parts per million. Zero may omit the % sign. */
int units_parse_share(const char *text, uint64_t *ppm, struct error *err);

/*
 * Parses a date, or a date and a time, as YAML and RFC 3339 write them, into seconds since 1970.
 * With no zone it is in UTC, and a date alone means its first second.
 */
int units_parse_date(const char *text, int64_t *seconds, struct error *err);

/* These two use the largest unit that divides the value exactly, and return `out`. */
char *units_format_duration(uint64_t ms, char out[UNITS_TEXT_BYTES]);
char *units_format_size(uint64_t bytes, char out[UNITS_TEXT_BYTES]);

/* Writes seconds since 1970 as "2025-01-31T12:00:00Z", or as "" if out of range. Returns `out`. */
char *units_format_date(int64_t seconds, char out[UNITS_TEXT_BYTES]);
