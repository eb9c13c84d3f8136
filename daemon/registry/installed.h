/* Finds the overrides that are installed with this program. */
#pragma once

#include "daemon/registry/registry.h"

/* The folder of the shipped overrides, relative to this program's own. The caller frees it. */
char *installed_folder(void);

/* Loads the shipped overrides, and then those in `folders`. */
int installed_overrides(struct registry *registry, char *const *folders, size_t count,
                        struct error *err);
