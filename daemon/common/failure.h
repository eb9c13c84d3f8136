/* Why a child's task failed, and whether the override or the machine was at fault. */
#pragma once

#include <stdbool.h>

#define FAILURE_DETAIL_BYTES 256

struct failure {
    const char *reason; /* a REASON_ word; NULL if the machine was at fault, not the override */
    bool timeout;       /* it ran out of time, which a busy machine could also have caused */
    char detail[FAILURE_DETAIL_BYTES];
    const char *evidence; /* a log or a report, which this struct does not own; may be NULL */
    bool lasting;         /* the machine was at fault, and an early retry would fail too */
};

/* Resets *failure, and sets its reason and its sanitized detail. */
void failure_set(struct failure *failure, const char *reason, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
