/* Keeps the disk cache of compiled code within --cache-limit. The trimming runs on a thread. */
#pragma once

#include "daemon/dispatch/dispatcher.h"

/* Starts a trim if dispatcher->eviction.due is set and none is running. */
void eviction_advance(struct dispatcher *dispatcher);
