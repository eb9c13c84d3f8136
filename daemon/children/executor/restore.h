/* Putting a call's backup back from the supervisor, for when no executor can. */
#pragma once

#include "daemon/children/executor/shared_fd.h"

/*
 * `buffers` has the memory of each operand. Fails unless all that it must copy is host memory.
 * Blocks for the length of the copy.
 */
int restore_in_supervisor(const struct call *call,
                          const struct shared_fd *const buffers[OVD_MAX_OPERANDS],
                          const struct shared_fd *backup, struct error *err);
