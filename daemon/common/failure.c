#include "daemon/common/failure.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/text.h"

void failure_set(struct failure *failure, const char *reason, const char *format, ...)
{
    va_list args;

    *failure = (struct failure){.reason = reason};
    va_start(args, format);
    vsnprintf(failure->detail, sizeof failure->detail, format, args);
    va_end(args);
    text_sanitize(failure->detail, false);
}
