/*
 * The subject of a benchmark: a daemon that the benchmark starts, and a client that runs a bf16
 * rms_norm of zeros on that daemon's device buffers.
 */
#pragma once

#include <sys/types.h>

#include "ovd.h"

/*
 * Set `sizes` and optionally `rules`, and zero the rest. It points into itself, so do not move it.
 */
struct subject {
    int64_t sizes[2];
    const char *rules; /* the lines of a YAML list, or NULL */
    char folder[32];
    pid_t pid;
    double start_ms; /* from the daemon's latest fork until it answered */
    ovd_client *client;
    struct ovd_tensor tensors[4];
};

/* `defaults` go into the policy. The state folder is kept between starts, until subject_forget. */
void subject_start(struct subject *subject, const char *defaults);
void subject_stop(struct subject *subject);
void subject_forget(struct subject *subject);

/* Returns the time that the call took, in microseconds. */
double subject_call(const struct subject *subject, uint32_t flags, struct ovd_result *result);
