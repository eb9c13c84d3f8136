/*
 * Tells the supervisor, through shared memory, what this executor is doing. The supervisor uses
 * that to time a kernel, and to decide whether a crash was the kernel's fault.
 */
#pragma once

#include "daemon/children/executor/executor_shm.h"

/* Call this before the others. */
void progress_init(struct executor_shm *shm);

/* Records that `phase` begins now. Returns the time in ns. */
uint64_t progress_mark(enum phase phase);

/* Records that the call's outputs may change from now on. */
void progress_touch_outputs(void);
