/* Maps GPU buffers and waits for streams. Loads the CUDA driver on first use. Needs no lock. */
#pragma once

#include "client/lib/api_call.h"

int gpu_map(struct api_call *api, const char *uuid, int fd, uint64_t bytes, void **address);
void gpu_unmap(void *address, uint64_t bytes);

/* Waits for the work queued on a CUstream, until the API call's deadline. */
int gpu_await_stream(struct api_call *api, void *stream);
