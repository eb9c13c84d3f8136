#include "daemon/children/footprint.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/children/ptxas_report.h"
#include "proto/reason.h"

#define FORMAT "ovd footprint 3"

/* Appended to the code. The driver and dlopen ignore bytes after the end of an ELF file. */
struct trailer {
    struct footprint footprint;
    char format[sizeof FORMAT];
};

static uint32_t local_bytes(const struct footprint *footprint)
{
    return footprint->stack_bytes > footprint->spill_bytes ? footprint->stack_bytes
                                                           : footprint->spill_bytes;
}

/* Starts from the cubin's figures, since many warnings can push a kernel's out of the log. */
static struct footprint measure_kernel(const struct cubin_kernel *kernel, const char *log)
{
    struct footprint footprint = {.registers = kernel->registers,
                                  .stack_bytes = kernel->stack_bytes,
                                  .spills = kernel->spills};
    struct kernel_resources report;

    text_copy_clean(footprint.kernel, sizeof footprint.kernel, kernel->name);
    while (ptxas_report_next(&log, &report)) {
        if (strncmp(report.name, kernel->name, sizeof report.name - 1) != 0)
            continue;
        footprint.spill_bytes = report.spill_bytes;
        footprint.spills = report.spill_bytes ? SPILLS_SOME : SPILLS_NONE;
        /* The cubin leaves out the frames of recursive functions. */
        if (report.stack_bytes > footprint.stack_bytes)
            footprint.stack_bytes = report.stack_bytes;
    }
    return footprint;
}

struct footprint footprint_measure(const struct cubin *cubin, const char *log)
{
    struct footprint worst = {0};
    struct cubin_kernel kernel;

    for (size_t cursor = 0; cubin_next_kernel(cubin, &cursor, &kernel);) {
        struct footprint next = measure_kernel(&kernel, log);
        if (local_bytes(&next) != local_bytes(&worst) ? local_bytes(&next) > local_bytes(&worst)
                                                      : next.registers > worst.registers)
            worst = next;
    }
    worst.includes_printf = cubin_imports(cubin, "vprintf");
    worst.calls = (worst.includes_printf ? FOOTPRINT_CALLS_PRINTF : 0) |
                  (cubin_imports(cubin, "__assertfail") ? FOOTPRINT_CALLS_ASSERT : 0);
    return worst;
}

/* Looks for the names of imports. The C compiler turns a printf with no arguments into puts. */
struct footprint footprint_of_host_code(const char *code, size_t size)
{
    bool prints = memmem(code, size, "printf", strlen("printf")) ||
                  memmem(code, size, "\0puts", sizeof "\0puts");

    return (struct footprint){.calls = prints ? FOOTPRINT_CALLS_PRINTF : 0};
}

int footprint_attach(const char *code, size_t size, const struct footprint *footprint,
                     struct error *err)
{
    struct trailer trailer = {*footprint, FORMAT};
    char *file = alloc_zeroed(size + sizeof trailer, 1);

    memcpy(file, code, size);
    memcpy(file + size, &trailer, sizeof trailer);
    int fd = file_from_memory(file, size + sizeof trailer, err);
    free(file);
    return fd;
}

bool footprint_read(int code_fd, struct footprint *footprint)
{
    struct trailer trailer;
    struct stat info;

    if (fstat(code_fd, &info) || (size_t)info.st_size <= sizeof trailer ||
        pread(code_fd, &trailer, sizeof trailer, info.st_size - (off_t)sizeof trailer) !=
            sizeof trailer ||
        memcmp(trailer.format, FORMAT, sizeof FORMAT) != 0 ||
        trailer.footprint.spills > SPILLS_UNKNOWN ||
        trailer.footprint.delayed_offset >= (size_t)info.st_size - sizeof trailer ||
        !memchr(trailer.footprint.kernel, 0, sizeof trailer.footprint.kernel))
        return false;
    for (size_t i = 0; i < OVD_MAX_LAUNCHES; i++) {
        if (!signature_is_valid(&trailer.footprint.signatures[i]))
            return false;
    }
    *footprint = trailer.footprint;
    text_sanitize(footprint->kernel, false);
    return true;
}

bool footprint_exceeds(const struct footprint *footprint, uint64_t max_local_bytes,
                       struct failure *failure)
{
    static const char *const CAUSES[] = {
        [SPILLS_NONE] = "no spills: most likely an array indexed at run time",
        [SPILLS_SOME] = "spills: register pressure",
        [SPILLS_UNKNOWN] = "no record of whether it spills or indexes an array at run time",
    };
    char use[FAILURE_DETAIL_BYTES] = "";

    if (local_bytes(footprint) <= max_local_bytes)
        return false;
    if (footprint->stack_bytes == CUBIN_UNBOUNDED_STACK) {
        text_copy(use, sizeof use, "a stack with no bound: recursion");
    } else if (footprint->includes_printf) {
        text_append(use, sizeof use,
                    "a stack frame of %u bytes, and the code calls printf, which passes its "
                    "arguments there",
                    footprint->stack_bytes);
    } else {
        text_append(use, sizeof use, "a stack frame of %u bytes and ", footprint->stack_bytes);
        if (footprint->spill_bytes)
            text_append(use, sizeof use, "%u bytes of ", footprint->spill_bytes);
        text_append(use, sizeof use, "%s", CAUSES[footprint->spills]);
    }
    failure_set(failure, REASON_LOCAL_MEMORY,
                "kernel %s has %u registers, %s; max_local_bytes is %" PRIu64, footprint->kernel,
                footprint->registers, use, max_local_bytes);
    return true;
}

void footprint_blame_printf(const struct footprint *footprint, struct failure *failure)
{
    if (footprint->calls & FOOTPRINT_CALLS_PRINTF && failure->reason &&
        (strcmp(failure->reason, REASON_SLOWER) == 0 ||
         strcmp(failure->reason, REASON_LAUNCH_TIMEOUT) == 0))
        text_append(failure->detail, sizeof failure->detail, "; it calls printf, which is slow");
}
