/* The kinds of device that kernels run on. */
#pragma once

enum backend { BACKEND_HOST, BACKEND_CUDA, BACKEND_COUNT };

static inline const char *backend_name(enum backend backend)
{
    return backend == BACKEND_CUDA ? "cuda" : "host";
}
