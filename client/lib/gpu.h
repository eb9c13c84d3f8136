/* What libovd asks of the CUDA driver, which it loads on first use. None of it needs the lock. */
#pragma once

#include "client/lib/api_call.h"

int gpu_map(struct task *task, const char *uuid, int fd, uint64_t bytes, void **address);
void gpu_unmap(void *address, uint64_t bytes);

/* Waits for the work queued on a CUstream, until the task's deadline. */
int gpu_await_stream(struct task *task, void *stream);
