/* The compilers: the system's cc, NVRTC and nvJitLink. Only children may call these. */
#pragma once

#include "child.pb-c.h"
#include "daemon/machine/machine.h"

#define TOOLCHAIN_LOG_LIMIT_BYTES (64 << 10)

struct toolchain_output {
    char log[TOOLCHAIN_LOG_LIMIT_BYTES];
    char *code; /* the caller's */
    size_t size;
};

/* ERR_INVALID blames the source. Any other code is the machine's trouble. */
int toolchain_compile_c(const Ovd__Compile *job, struct toolchain_output *output,
                        struct error *err);
int toolchain_compile_cuda(const Ovd__Compile *job, struct toolchain_output *output,
                           struct error *err);
int toolchain_take_prebuilt(const Ovd__Compile *job, struct toolchain_output *output,
                            struct error *err);
int toolchain_compile_ptx(const Ovd__Compile *job, const char *ptx, struct toolchain_output *output,
                          struct error *err);

/* The code runs on one architecture alone, so it may as well have all its instructions. */
static inline const char *toolchain_arch_suffix(int sm)
{
    return sm >= 90 ? "a" : "";
}

void toolchain_identify_cc(struct compiler_info *info);
void toolchain_identify_nvrtc(struct compiler_info *info);

/* Fails with ERR_INVALID, quoting the first error in a compiler's log. */
int toolchain_blame_source(const char *log, struct error *err);
