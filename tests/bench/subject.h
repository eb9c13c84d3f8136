/* A daemon of the benchmark's own, and a bf16 rms_norm of zeros on its device buffers. */
#pragma once

#include <sys/types.h>

#include "ovd.h"

/* Starts as zeros, but for the sizes and any rules. It points into itself. */
struct subject {
    int64_t sizes[2];
    const char *rules; /* the lines of a YAML list, or NULL */
    char folder[32];
    pid_t pid;
    double start_ms; /* from its last fork until it answered */
    ovd_client *client;
    struct ovd_tensor tensors[4];
};

/* `defaults` go into its policy. It keeps its state from one start to the next until forgotten. */
void subject_start(struct subject *subject, const char *defaults);
void subject_stop(struct subject *subject);
void subject_forget(struct subject *subject);

/* Returns the time that the call took, in microseconds. */
double subject_call(const struct subject *subject, uint32_t flags, struct ovd_result *result);
