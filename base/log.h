/* The daemon's log: one line on stderr per call, whatever the arguments hold. */
#pragma once

void log_line(const char *level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_info(...) log_line("info", __VA_ARGS__)
#define log_warn(...) log_line("warning", __VA_ARGS__)
#define log_error(...) log_line("error", __VA_ARGS__)

/* Logs a line, and passes it to the observer as an event. Call it only on the loop's thread. */
void log_event(const char *level, const char *kind, const char *subject, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

typedef void log_observer(void *context, const char *kind, const char *subject, const char *line);

/* Sets the one observer of events. NULL removes it. */
void log_observe(log_observer *observer, void *context);
