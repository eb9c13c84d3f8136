/* Reads an override's manifest, override.yaml. */
#pragma once

#include "daemon/registry/override.h"

#define MANIFEST_NAME "override.yaml"
#define MANIFEST_MAX_PRIORITY 1000000
#define MANIFEST_MAX_INCLUDES 16

/* override_add_folder, or the fuzzer's stand-in, which must not read this machine's files. */
typedef int manifest_add_folder(struct override *override, const char *folder, struct error *err);

/*
 * Fills in an override whose snapshot has the files of its own folder. Each folder under `include`
 * goes to `add_folder`, and that key is then removed from the snapshot's manifest. So a copy of the
 * snapshot needs no other folder, and the hash does not depend on where the files came from.
 */
int manifest_read(struct override *override, manifest_add_folder *add_folder, struct error *err);

/* Fails with ERR_INVALID for a bad character or length, or for a word that policies reserve. */
int manifest_check_name(const char *name, struct error *err);
