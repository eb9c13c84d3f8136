/* Reads what each kernel uses from the log of ptxas -v. */
#pragma once

#include <stdbool.h>

struct kernel_resources {
    char name[128];
    unsigned registers, stack_bytes, spill_bytes, shared_bytes;
};

/* Reads the next kernel's report, and moves *log past it. False when there are no more. */
bool ptxas_report_next(const char **log, struct kernel_resources *kernel);
