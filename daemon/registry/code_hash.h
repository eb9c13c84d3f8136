/*
 * A hash of a kernel's own code: its source, and the files that this includes. The planner, the
 * manifest, other files, names of files, the order of includes, comments and spacing have no part
 * in it. The store keeps it, so to change how it is made is to change the store's format.
 */
#pragma once

#include "daemon/registry/registry.h"

/* Of an override whose manifest has been read. */
void code_hash_make(const struct override *override, char hash[DIGEST_TEXT_BYTES]);
