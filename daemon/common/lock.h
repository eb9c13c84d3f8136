/*
 * File locks that keep a second daemon off a state folder or a socket. A lock ends when its process
 * does.
 */
#pragma once

#include "base/error.h"

/*
 * Locks the file `path`. `what` names the thing that it guards, for the error message. Returns a
 * descriptor that holds the lock until it is closed, or a negative code.
 */
int lock_open(const char *path, const char *what, struct error *err);
