#pragma once

#include "daemon/registry/registry.h"

/* Where the shipped overrides lie, beside this program. The caller frees it. */
char *installed_folder(void);

/* Loads the shipped overrides, and then those in `folders`. */
int installed_overrides(struct registry *registry, char *const *folders, size_t count,
                        struct error *err);
