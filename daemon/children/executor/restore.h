/* Copies a call's backup over its outputs from the supervisor, for when no executor can. */
#pragma once

#include "daemon/children/executor/shared_fd.h"

/*
 * `buffers` has the memory of each operand. Fails if the backup or an updated output is on a GPU.
 * Blocks for the length of the copy.
 */
int restore_in_supervisor(const struct call *call,
                          const struct shared_fd *const buffers[OVD_MAX_OPERANDS],
                          const struct shared_fd *backup, struct error *err);
