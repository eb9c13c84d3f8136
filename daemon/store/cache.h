/* The cache of compiled code on disk, with one file for each variant. Every call blocks. */
#pragma once

#include <stdint.h>
#include <time.h>

#include "base/error.h"

#define CACHE_CODE_LIMIT_BYTES (64 << 20)

/*
 * Returns a sealed memfd with the code, or a negative code. ERR_NOT_FOUND is a plain miss. A
 * damaged entry is an error too, and the next write replaces it.
 */
int cache_read(const char *folder, const char *hash, struct error *err);

int cache_write(const char *folder, const char *hash, int code_fd, struct error *err);

/* Sets the time at which an entry was last used, if it exists. Reads and writes set it too. */
void cache_touch(const char *folder, const char *hash, struct timespec used);

/* Removes the entries that a crash left half written. No write may be in progress. */
void cache_sweep(const char *folder);

/*
 * Removes the least recently used entries until the rest fit in `limit_bytes`. Returns the size of
 * the rest. Files that ovd did not write are neither counted nor removed.
 */
uint64_t cache_trim(const char *folder, uint64_t limit_bytes, unsigned *removed);
