#include "base/units.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#define KIB UINT64_C(1024)

struct unit {
    const char *name;
    uint64_t scale;
};

/*
 * A kind of quantity. Its units are listed from the largest down to the one of scale 1. Any that
 * follow are accepted as input, but never printed.
 */
struct quantity {
    const char *noun;
    const char *example;
    uint64_t max;
    struct unit units[16];
};

static const struct quantity DURATION = {
    "duration",
    "500ms, 30s, 5m or 1h",
    UINT64_C(86400000) * 3650,
    {{"d", 86400000}, {"h", 3600000}, {"m", 60000}, {"s", 1000}, {"ms", 1}, {"min", 60000}},
};

static const struct quantity SIZE = {
    "size",
    "512MiB or 4GiB",
    UINT64_C(1) << 50,
    {{"TiB", KIB << 30},
     {"GiB", KIB << 20},
     {"MiB", KIB << 10},
     {"KiB", KIB},
     {"B", 1},
     {"Ti", KIB << 30},
     {"Gi", KIB << 20},
     {"Mi", KIB << 10},
     {"Ki", KIB},
     {"TB", 1000000000000},
     {"GB", 1000000000},
     {"MB", 1000000},
     {"kB", 1000}},
};

static char *format(const struct quantity *kind, uint64_t value, char *out)
{
    const struct unit *unit = kind->units;

    while (value % unit->scale)
        unit++;
    snprintf(out, UNITS_TEXT_BYTES, "%" PRIu64 "%s", value / unit->scale, unit->name);
    return out;
}

static int parse(const struct quantity *kind, const char *text, uint64_t *value, struct error *err)
{
    char *end;
    double number = strtod(text, &end);
    const struct unit *unit = kind->units;
    const char *suffix = end + strspn(end, " ");

    while (unit->name && strcasecmp(unit->name, suffix) != 0)
        unit++;
    if (end == text || end != text + strspn(text, "0123456789.") || !unit->name)
        return error_set(err, ERR_INVALID,
                         "'%.80s' is not a %s: expected a number and a unit, as in %s", text,
                         kind->noun, kind->example);

    double scaled = number * (double)unit->scale;
    if (scaled < 1 || scaled > (double)kind->max) {
        char low[UNITS_TEXT_BYTES], high[UNITS_TEXT_BYTES];
        return error_set(err, ERR_INVALID, "'%.80s' is out of range: expected a %s from %s to %s",
                         text, kind->noun, format(kind, 1, low), format(kind, kind->max, high));
    }
    *value = (uint64_t)(2 * scaled + 1) / 2;
    return 0;
}

int units_parse_count(const char *text, int64_t *count, struct error *err)
{
    int64_t value = 0;

    if (!isdigit((unsigned char)*text) || text[strspn(text, "0123456789_")])
        return error_set(err, ERR_INVALID, "'%.80s' is not a whole number of 0 or more", text);
    for (const char *at = text; *at; at++) {
        if (*at != '_' && (__builtin_mul_overflow(value, 10, &value) ||
                           __builtin_add_overflow(value, *at - '0', &value)))
            return error_set(err, ERR_INVALID, "'%.80s' is too large: the limit is 2^63 - 1", text);
    }
    *count = value;
    return 0;
}

int units_parse_duration(const char *text, uint64_t *ms, struct error *err)
{
    return parse(&DURATION, text, ms, err);
}

int units_parse_size(const char *text, uint64_t *bytes, struct error *err)
{
    return parse(&SIZE, text, bytes, err);
}

int units_parse_share(const char *text, uint64_t *ppm, struct error *err)
{
    char *end;
    double parts = strtod(text, &end) * UNITS_WHOLE_PPM / 100;
    const char *suffix = end + strspn(end, " ");

    if (end == text || end != text + strspn(text, "0123456789.") ||
        (strcmp(suffix, "%") != 0 && (*suffix || parts != 0)))
        return error_set(err, ERR_INVALID, "'%.80s' is not a percentage, such as 1%% or 0.5%%",
                         text);
    if (parts > UNITS_WHOLE_PPM || (parts > 0 && parts < 0.999))
        return error_set(err, ERR_INVALID,
                         "'%.80s' is out of range: expected 0%%, or 0.0001%% to 100%%", text);
    *ppm = (uint64_t)(2 * parts + 1) / 2;
    return 0;
}

char *units_format_duration(uint64_t ms, char out[UNITS_TEXT_BYTES])
{
    return format(&DURATION, ms, out);
}

char *units_format_size(uint64_t bytes, char out[UNITS_TEXT_BYTES])
{
    return format(&SIZE, bytes, out);
}

/* Reads the time and zone that may follow a date. Returns the rest of the text, or NULL. */
static const char *read_time(const char *at, struct tm *parts)
{
    if (!*at || !strchr("Tt ", *at) || !(at = strptime(at + 1, "%H:%M", parts)))
        return at;
    if (*at == ':' && !(at = strptime(at, ":%S", parts)))
        return NULL;
    if (*at == '.')
        at += 1 + strspn(at + 1, "0123456789");
    at += strspn(at, " ");
    if (!*at || strcasecmp(at, "UTC") == 0 || strcasecmp(at, "Z") == 0)
        return "";
    return strptime(at, "%z", parts);
}

int units_parse_date(const char *text, int64_t *seconds, struct error *err)
{
    char example[UNITS_TEXT_BYTES];
    struct tm parts = {0};
    const char *rest = strptime(text, "%Y-%m-%d", &parts);

    if (rest && (rest = read_time(rest, &parts)) && !*rest) {
        /* timegm clears the offset, and turns the 31st of February into a day of March. */
        long offset = parts.tm_gmtoff;
        int day = parts.tm_mday;

        *seconds = timegm(&parts) - offset;
        if (parts.tm_mday == day && *seconds > 0)
            return 0;
    }
    return error_set(err, ERR_INVALID, "'%.80s' is not a date, or a date and a time as in %s", text,
                     units_format_date(time(NULL), example));
}

char *units_format_date(int64_t seconds, char out[UNITS_TEXT_BYTES])
{
    struct tm utc;

    *out = '\0';
    if (gmtime_r(&(time_t){seconds}, &utc))
        strftime(out, UNITS_TEXT_BYTES, "%FT%TZ", &utc);
    return out;
}
