/*
 * The device that holds a call's tensors, which is the host or a CUDA context, and how to load and
 * launch kernels there. Needs no lock.
 */
#pragma once

#include <stdbool.h>

#include "client/lib/api_call.h"
#include "kernels/contract/plan.h"

struct call_device {
    const struct call_device_ops *ops;
    void *context; /* a CUcontext */
    char name[48]; /* the daemon's name for it */
    struct ovd_target target;
};

/* CU_STREAM_PER_THREAD: one handle, for a different stream in each thread. */
#define CALL_DEVICE_STREAM_PER_THREAD 2

enum event_state { EVENT_PASSED, EVENT_PENDING, EVENT_FAILED };

/* A function that takes no `device` works in the current context. */
struct call_device_ops {
    enum backend backend;
    /* Fills in the rest of *device from the current context. */
    int (*describe)(struct call_device *device, struct error *err);
    /* `enter` makes the device's context current in this thread, and `leave` undoes that. */
    int (*enter)(const struct call_device *device, struct error *err);
    void (*leave)(void);

    /* Loads an override's code from `fd`. If that is negative, loads the reference of `op`. */
    int (*load)(int fd, const struct op *op, void **code, bool *may_assert, struct error *err);
    /* Looks up the plan's kernels in loaded code. */
    int (*prepare)(void *code, const struct op *op, const struct ovd_plan *plan, void **kernels,
                   struct error *err);
    int (*launch)(const struct ovd_plan *plan, void *const *kernels,
                  const struct ovd_problem *problem, const struct plan_memory *memory, void *stream,
                  struct error *err);

    bool (*is_capturing)(void *stream);
    int (*copy)(void *to, const void *from, uint64_t bytes, void *stream, struct error *err);
    int (*finish)(void *stream, struct error *err);
    /*
     * The sticky CUDA error of the device's context, or 0 if it has none that a kernel can cause. A
     * failed assertion counts only if the kernel `may_assert`.
     */
    uint32_t (*fault)(const struct call_device *device, bool may_assert);

    /* The host has none of the rest. This one creates the event if *event is NULL. */
    bool (*record_event)(void **event, void *stream);
    /*
     * Any thread may call these, even during a capture. `context` is the id that the device's
     * context had when the event was made. If that context is gone, the event is not touched.
     */
    enum event_state (*query_event)(const struct call_device *device, uint64_t context,
                                    void *event);
    void (*destroy_event)(const struct call_device *device, uint64_t context, void *event);
    /* As record_event, on the default stream. False if that would disturb a capture. */
    bool (*record_default_event)(const struct call_device *device, uint64_t context, void **event);
};

extern const struct call_device_ops call_device_host;

/*
 * Gives the functions for CUDA, and an id of the current context that is never 0 and never reused.
 * If the thread has no context, makes the primary context of `gpu` current.
 */
int call_device_find_gpu(int64_t gpu, const struct call_device_ops **device_ops, uint64_t *context,
                         struct error *err);
