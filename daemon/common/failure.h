/* How a child's work went wrong, and whether the override is to blame. */
#pragma once

#include <stdbool.h>

#define FAILURE_DETAIL_BYTES 256

struct failure {
    const char *reason; /* a denial's reason; NULL when the trouble is the machine's */
    bool timeout;       /* a busy machine could have caused it */
    char detail[FAILURE_DETAIL_BYTES];
    const char *evidence; /* borrowed; may be NULL */
    bool lasting;         /* for the machine's trouble: a try soon after would fail too */
};

void failure_set(struct failure *failure, const char *reason, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
