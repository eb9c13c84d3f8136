/*
 * Giving up the rights that a child does not need, before it touches an override.
 *
 * Landlock limits where the process may write and whom it may signal. Seccomp refuses sockets and
 * the system calls that Landlock does not govern. Reading files is not limited. Both bind the
 * calling thread and whatever it starts later, so call this before starting any thread.
 */
#pragma once

#include "base/error.h"
#include "daemon/roles/sandbox/sandbox_kind.h"

/* What Linux could not provide. An empty text means that the whole sandbox is in force. */
struct sandbox_gaps {
    int feature_count; /* of Landlock and seccomp, how many are in force, fully or not */
    char text[192];
};

/*
 * `folder` is for SANDBOX_COMPILER and must exist. It and `gaps` may be NULL. A feature that Linux
 * lacks is no error. The call fails if one that it has cannot be set up, as when descriptors run
 * out, and then the caller must not go on with its work.
 */
int sandbox_enter(enum sandbox_kind kind, const char *folder, struct sandbox_gaps *gaps,
                  struct error *err);
