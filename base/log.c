#include "base/log.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/text.h"
#include "base/units.h"

#define LOG_LINE_BYTES 2048
#define LOG_WAIT_MS 50

static log_observer *event_observer;
static void *event_context;

/* Lines are dropped while stderr is full, as a write would block the loop and its watchdogs. */
static bool has_room(void)
{
    static _Thread_local unsigned long dropped;

    if (poll(&(struct pollfd){STDERR_FILENO, POLLOUT, 0}, 1, dropped ? 0 : LOG_WAIT_MS) == 0) {
        dropped++;
        return false;
    }
    if (dropped)
        fprintf(stderr, "%lu lines were dropped, as the log was not being read\n", dropped);
    dropped = 0;
    return true;
}

void log_line(const char *level, const char *format, ...)
{
    char message[LOG_LINE_BYTES];
    char stamp[UNITS_TEXT_BYTES];
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    units_format_date(time(NULL), stamp);
    if (has_room())
        fprintf(stderr, "%s %s: %s\n", stamp, level, text_sanitize(message, false));
}

void log_event(const char *level, const char *kind, const char *subject, const char *format, ...)
{
    char message[LOG_LINE_BYTES];
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    log_line(level, "%s", message);
    if (event_observer)
        event_observer(event_context, kind, subject, message);
}

void log_observe(log_observer *observer, void *context)
{
    event_observer = observer;
    event_context = context;
}
