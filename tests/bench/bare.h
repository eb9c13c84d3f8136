/* The least that a call into another process can cost: an echo, and on a GPU an empty kernel. */
#pragma once

/* Forks the other process, so this one must not have used CUDA. NULL means no GPU. Gives a socket.
 */
int bare_start(const char *gpu);

void bare_call(int socket);
