/* The compilers: the system's cc, NVRTC and nvJitLink. Only children may call these. */
#pragma once

#include "child.pb-c.h"
#include "daemon/children/machine.h"
#include "daemon/children/signature.h"

#define TOOLCHAIN_LOG_LIMIT_BYTES (64 << 10)

struct toolchain_output {
    char log[TOOLCHAIN_LOG_LIMIT_BYTES];
    char *code; /* the caller's */
    size_t size;
    /* For each of the job's kernels, the enum parameter_kind of each parameter, if NVRTC told. */
    uint8_t parameter_kinds[OVD_MAX_LAUNCHES][SIGNATURE_MAX_PARAMETERS];
    bool has_parameter_kinds;
    char *ptx; /* the caller's; NULL if the code has none */
};

enum toolchain_edition {
    TOOLCHAIN_AS_WRITTEN,
    TOOLCHAIN_WITHOUT_DEBUGGING, /* printf and assert do nothing */
};

/* These fail with ERR_INVALID if the source is at fault. Any other code blames the machine. */
int toolchain_compile_c(const Ovd__Compile *job, struct toolchain_output *output,
                        struct error *err);
int toolchain_compile_cuda(const Ovd__Compile *job, enum toolchain_edition edition,
                           struct toolchain_output *output, struct error *err);
int toolchain_take_prebuilt(const Ovd__Compile *job, struct toolchain_output *output,
                            struct error *err);
int toolchain_compile_ptx(const Ovd__Compile *job, const char *ptx, struct toolchain_output *output,
                          struct error *err);

/* From sm_90, "a" enables instructions that only that exact architecture has, such as wgmma. */
static inline const char *toolchain_arch_suffix(int sm)
{
    return sm >= 90 ? "a" : "";
}

void toolchain_identify_cc(struct compiler_info *info);
void toolchain_identify_nvrtc(struct compiler_info *info);

/* NVRTC's major version, or this build's if there is no NVRTC. */
int toolchain_cuda_major(void);

/*
 * Compilers read an input's name that begins with '-' or '@' as options, even in a folder. So they
 * get a copy of the source under a hidden name, which no file of an override has. This is its text,
 * in which diagnostics name the original, after `prefix`. The caller frees it.
 */
char *toolchain_copy_source(const Ovd__SourceFile *file, const char *prefix, size_t *size);

/* As strstr on a compiler's log, but it passes over words that are only part of a file's name. */
const char *toolchain_find_words(const Ovd__Compile *job, const char *log, const char *words);

/* Fails with ERR_INVALID, quoting the first error in a compiler's log. */
int toolchain_blame_source(const Ovd__Compile *job, const char *log, struct error *err);
