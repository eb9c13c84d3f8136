/* Reads what each kernel uses from the log of ptxas -v. */
#pragma once

#include <stdbool.h>

/* The stack and spills are the most of the kernel and of any function that it calls. */
struct kernel_resources {
    char name[128];
    unsigned registers, stack_bytes, spill_bytes, shared_bytes;
};

/* Reads the next kernel's report, and moves *log past it. False when there are no more. */
bool ptxas_report_next(const char **log, struct kernel_resources *kernel);
