#include "daemon/children/ptxas_report.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ENTRY "Compiling entry function '"

/* The largest number in front of a `label` between `start` and `end`, or 0. */
static unsigned number_before(const char *start, const char *end, const char *label)
{
    unsigned largest = 0;

    for (const char *at; (at = memmem(start, (size_t)(end - start), label, strlen(label)));) {
        const char *digits = at;
        while (digits > start && isdigit((unsigned char)digits[-1]))
            digits--;
        unsigned number = digits < at ? (unsigned)strtoul(digits, NULL, 10) : 0;
        largest = number > largest ? number : largest;
        start = at + strlen(label);
    }
    return largest;
}

bool ptxas_report_next(const char **log, struct kernel_resources *kernel)
{
    const char *start = strstr(*log, ENTRY);

    if (!start)
        return false;
    start += strlen(ENTRY);

    const char *next = strstr(start, ENTRY), *end = next ? next : start + strlen(start);
    snprintf(kernel->name, sizeof kernel->name, "%.*s", (int)strcspn(start, "'"), start);
    kernel->registers = number_before(start, end, " registers");
    kernel->stack_bytes = number_before(start, end, " bytes stack frame");
    kernel->spill_bytes = number_before(start, end, " bytes spill stores");
    kernel->shared_bytes = number_before(start, end, " bytes smem");
    *log = end;
    return true;
}
