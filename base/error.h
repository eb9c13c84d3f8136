/* The error convention: a function returns 0, or a negative code with a message in *err. */
#pragma once

/* The numbers are on the wire and in ovd.h, so they never change. */
#define ERROR_TABLE(X)                     \
    X(INVALID, 1, "invalid request")       \
    X(NOT_FOUND, 2, "not found")           \
    X(PERMISSION, 3, "not permitted")      \
    X(LIMIT, 4, "limit exceeded")          \
    X(MEMORY, 5, "out of memory")          \
    X(UNSUPPORTED, 6, "not supported")     \
    X(TIMEOUT, 7, "timed out")             \
    X(DEVICE, 8, "device failure")         \
    X(PROTOCOL, 9, "protocol violation")   \
    X(VERSION, 10, "incompatible version") \
    X(SYSTEM, 11, "system call failed")    \
    X(NO_DAEMON, 12, "no daemon")          \
    X(DISCONNECTED, 13, "connection lost") \
    X(UNSETTLED, 14, "timed out, and the op may still be running")

enum {
#define X(name, number, text) ERR_##name = -(number),
    ERROR_TABLE(X)
#undef X
};

#define ERROR_MESSAGE_BYTES 1024

struct error {
    int code;
    char message[ERROR_MESSAGE_BYTES];
};

/* Fills *err. The arguments may point into err->message, so a caller can add context to it. */
void error_format(struct error *err, int code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Fills *err and evaluates to `code`. A macro, so that static analysis sees a nonzero result. */
#define error_set(err, code, ...) (error_format((err), (code), __VA_ARGS__), (code))

const char *error_name(int code);
