#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "base/text.h"

#define LOG_LINE_BYTES 2048

void log_line(const char *level, const char *format, ...)
{
    char message[LOG_LINE_BYTES];
    char stamp[32];
    time_t now = time(NULL);
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&now, &(struct tm){0}));
    fprintf(stderr, "%s %s: %s\n", stamp, level, text_sanitize(message, false));
}
