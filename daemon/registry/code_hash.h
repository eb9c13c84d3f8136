/*
 * A hash of an override's own code: its kernel, its planner, and the files that those name. Other
 * files, the manifest, comments and spacing have no part in it. Denials store it, so to change how
 * it is made is to change the store's format.
 */
#pragma once

#include "daemon/registry/registry.h"

/* Of an override whose manifest has been read. */
void code_hash_make(const struct override *override, char hash[DIGEST_TEXT_BYTES]);
