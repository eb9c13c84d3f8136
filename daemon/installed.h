#pragma once

#include "daemon/registry/registry.h"

/* Loads the shipped overrides, which lie beside this program, and then those in `folders`. */
int installed_overrides(struct registry *registry, char *const *folders, size_t count,
                        struct error *err);
