/* Locks that keep a second daemon off a state folder or a socket, and end with their holder. */
#pragma once

#include "base/error.h"

/*
 * Locks the file `path`. `what` is what it guards, for the message. Returns a descriptor that holds
 * the lock until it is closed, or a negative code.
 */
int lock_open(const char *path, const char *what, struct error *err);
