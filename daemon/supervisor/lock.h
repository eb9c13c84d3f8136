/* Locks that keep a second daemon off a state folder or a socket, and end with their holder. */
#pragma once

#include "base/error.h"

/* Locks the file `path` for the life of the process. `what` is what it guards, for the message. */
int lock_take(const char *path, const char *what, struct error *err);
