/*
 * The code hash covers only a kernel's code: its source, and the files that the source includes.
 * The planner, the manifest, other files, file names, the order of includes, comments and spacing
 * do not affect it, so a denial from live data outlasts such edits. Stored denials hold the hash,
 * so a change to how it is made is a change to the store's format.
 */
#pragma once

#include "daemon/registry/override.h"

/* Sets the override's `code_hash` and `uses_system_headers`. Its manifest must have been read. */
void code_hash_make(struct override *override);
