/* The seccomp half of the sandbox: the system calls that a child may not make. */
#pragma once

#include "daemon/roles/sandbox/sandbox_kind.h"

/* A refused call fails with EPERM, and does not kill the child. Returns 0 or a negative errno. */
int syscall_filter_load(enum sandbox_kind kind);
