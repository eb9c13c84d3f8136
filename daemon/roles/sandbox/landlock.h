/* The Landlock half of the sandbox. Landlock has no C library, so these are its system calls. */
#pragma once

#include <stdbool.h>

#define LANDLOCK_VERSION_WITH_TRUNCATE 3

/*
 * Forbids changing any file but /dev/null, those in `folder` unless that is NULL, and with
 * `uses_gpu` the CUDA driver's. Descriptors that are open already, and memfds, are not affected.
 * Returns the version of the kernel's Landlock, or a negative errno.
 */
int landlock_restrict(const char *folder, bool uses_gpu);
