/* This process's lock on its state folder. It is retaken if the folder or lock file is removed. */
#pragma once

#include <stdint.h>

#include "base/error.h"

struct folder_identity {
    uint64_t device, inode;
};

/* Takes the lock. Call it once, before any thread uses the folder. `state` is not copied. */
int state_lock_take(const char *state, struct error *err);

/*
 * Confirms that this process still holds the lock. Call it before changing anything in the state
 * folder. It creates and locks the folder again if needed, and fails if another daemon holds it. It
 * blocks, and any thread may call it.
 *
 * `locked`, unless NULL, gets the folder's identity. If state_lock_take was never called, that is
 * zeros and the call succeeds.
 */
int state_lock_confirm(struct folder_identity *locked, struct error *err);
