/* The folders that compiles work in. They may lie among a user's own files. */
#pragma once

#include <stdint.h>

/* A path in `parent`, which is not made yet. The caller frees it. */
char *scratch_path(const char *parent, uint64_t number);

/* Removes those that a daemon has left in `parent`, and nothing else. Blocks. */
void scratch_sweep(const char *parent);
