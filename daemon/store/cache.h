/* Compiled code on disk, a file for each variant. Both calls block. */
#pragma once

#include "base/error.h"

#define CACHE_CODE_LIMIT_BYTES (64 << 20)

/*
 * Returns a sealed memfd with the code, or a negative code. ERR_NOT_FOUND is a plain miss. A
 * damaged entry is an error too, and the next write replaces it.
 */
int cache_read(const char *folder, const char *hash, struct error *err);

int cache_write(const char *folder, const char *hash, int code_fd, struct error *err);
