/* Where a call's tensors are, the host or a CUDA context, and what a lease does there. No lock. */
#pragma once

#include <stdbool.h>

#include "client/lib/api_call.h"
#include "kernels/contract/plan.h"

struct site {
    const struct site_kind *kind;
    void *context;   /* a CUcontext */
    char device[48]; /* as the daemon names it */
    struct ovd_target target;
};

/* Those that are given no site work in the current context. */
struct site_kind {
    enum backend backend;
    int (*describe)(struct site *site, struct error *err);
    /* Makes the site's context current for a thread that may have another, and undoes that. */
    int (*enter)(const struct site *site, struct error *err);
    void (*leave)(void);

    /* Takes the override's code from `fd`, or if that is negative the reference of `op`. */
    int (*load)(int fd, const struct op *op, void **code, bool *may_assert, struct error *err);
    int (*prepare)(void *code, const struct op *op, const struct ovd_plan *plan, void **kernels,
                   struct error *err);
    int (*launch)(const struct ovd_plan *plan, void *const *kernels,
                  const struct ovd_problem *problem, const struct plan_memory *memory, void *stream,
                  struct error *err);

    bool (*is_capturing)(void *stream);
    int (*copy)(void *to, const void *from, uint64_t bytes, void *stream, struct error *err);
    int (*finish)(void *stream, struct error *err);
    /* The lasting error of the site's own context, if such a kernel can cause it. Otherwise 0. */
    uint32_t (*fault)(const struct site *site, bool may_assert);
};

extern const struct site_kind site_host;

/* Gives the kind, and for the current context a number, not 0, that no other will ever have. */
int site_find_gpu(int64_t gpu, const struct site_kind **kind, uint64_t *context, struct error *err);
