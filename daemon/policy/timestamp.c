#include "daemon/policy/timestamp.h"

#include <string.h>
#include <strings.h>
#include <time.h>

/* Reads what may follow a date. Gives the rest, or NULL. */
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

int timestamp_parse(const char *text, int64_t *seconds, struct error *err)
{
    char example[TIMESTAMP_TEXT_BYTES];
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
                     timestamp_format(time(NULL), example));
}

char *timestamp_format(int64_t seconds, char out[TIMESTAMP_TEXT_BYTES])
{
    struct tm utc;

    *out = '\0';
    if (gmtime_r(&(time_t){seconds}, &utc))
        strftime(out, TIMESTAMP_TEXT_BYTES, "%FT%TZ", &utc);
    return out;
}
