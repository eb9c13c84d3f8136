#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_format(struct error *err, int code, const char *format, ...)
{
    char message[sizeof err->message];
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    memcpy(err->message, message, strlen(message) + 1);
    err->code = code;
}

const char *error_name(int code)
{
    switch (code) {
    case 0:
        return "success";
#define X(name, number, text) \
    case ERR_##name:          \
        return text;
        ERROR_TABLE(X)
#undef X
    default:
        return "unknown error";
    }
}
