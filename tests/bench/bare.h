/*
 * A baseline: the least that a call into another process can cost. The other process echoes a
 * message, and on a GPU also launches an empty kernel.
 */
#pragma once

/*
 * Forks the other process, so this one must not have used CUDA. `gpu` is NULL for none. Returns a
 * socket to that process.
 */
int bare_start(const char *gpu);

void bare_call(int socket);
