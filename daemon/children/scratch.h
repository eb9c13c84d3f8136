/* The temporary folders of compiles. Their parent may also hold a user's own files. */
#pragma once

#include <stdint.h>

/* The path for a new folder in `parent`. Nothing is created. The caller frees it. */
char *scratch_path(const char *parent, uint64_t number);

/* Removes those that a daemon has left in `parent`, and nothing else. Blocks. */
void scratch_sweep(const char *parent);
