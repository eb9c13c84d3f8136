/* This process's lock on its state folder, which is taken again if the folder or the file goes. */
#pragma once

#include <stdint.h>

#include "base/error.h"

struct folder_identity {
    uint64_t device, inode;
};

/* Once, before any thread uses the folder. `state` must last. */
int state_lock_take(const char *state, struct error *err);

/*
 * To be called before anything in the state folder is changed. Makes the folder and locks it again
 * if need be, and fails if another daemon has it. Blocks, and may be called from any thread.
 * `locked` may be NULL. In a process that took no lock it gets zeros, and the call succeeds.
 */
int state_lock_confirm(struct folder_identity *locked, struct error *err);
