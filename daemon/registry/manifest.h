/* An override's manifest. */
#pragma once

#include "daemon/registry/registry.h"

#define MANIFEST_NAME "override.yaml"
#define MANIFEST_MAX_PRIORITY 1000000

/* Fills in the rest of an override that has its path and files. */
int manifest_read(struct override *override, struct error *err);

/* Whether an override's name may have these characters, and so many. */
bool manifest_is_valid_name(const char *name);
