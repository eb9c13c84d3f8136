#include "kernels/contract/range.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "base/units.h"

int range_parse(const char *text, struct value_range *range, struct error *err)
{
    char min[RANGE_TEXT_BYTES];

    if (!strstr(text, "..")) {
        int rc = units_parse_count(text, &range->min, err);
        range->max = range->min;
        range->multiple_of = 1;
        return rc;
    }
    if (strlen(text) >= sizeof min)
        return error_set(err, ERR_INVALID, "'%.80s' is too long for a range", text);
    text_copy(min, sizeof min, text);

    char *max = strstr(min, ".."), *step = strchr(max, '/');
    *max = '\0';
    max += 2;
    if (step)
        *step++ = '\0';
    *range = (struct value_range){0, INT64_MAX, 1};
    if ((*min && units_parse_count(min, &range->min, err)) ||
        (*max && units_parse_count(max, &range->max, err)) ||
        (step && units_parse_count(step, &range->multiple_of, err)))
        return error_set(err, ERR_INVALID, "'%s' is not a range such as 65..128: %s", text,
                         err->message);
    if (!range->multiple_of || !range_has(range, range_last(range)))
        return error_set(err, ERR_INVALID, "'%s' can never match: %s", text,
                         range->min > range->max ? "its start is above its end"
                                                 : "no multiple is in that range");
    return 0;
}

char *range_format(const struct value_range *range, char out[RANGE_TEXT_BYTES])
{
    *out = '\0';
    if (range->min || !range->max)
        text_append(out, RANGE_TEXT_BYTES, "%" PRId64, range->min);
    if (range->min == range->max)
        return out;
    text_append(out, RANGE_TEXT_BYTES, "..");
    if (range->max != INT64_MAX)
        text_append(out, RANGE_TEXT_BYTES, "%" PRId64, range->max);
    if (range->multiple_of != 1)
        text_append(out, RANGE_TEXT_BYTES, "/%" PRId64, range->multiple_of);
    return out;
}

bool range_has(const struct value_range *range, int64_t value)
{
    return value >= range->min && value <= range->max && value % range->multiple_of == 0;
}

int64_t range_last(const struct value_range *range)
{
    return range->max - range->max % range->multiple_of;
}

int64_t range_representative(const struct value_range *range)
{
    int64_t below = range->min ? range->min - 1 : 0;

    if (range->max != INT64_MAX)
        return range_last(range);
    return below - below % range->multiple_of + range->multiple_of;
}
