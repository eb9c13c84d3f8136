/*
 * Every version of an override that a daemon has seen. Work in flight points at the version that
 * it began with, so none is freed while the daemon runs. Memory grows only with real edits.
 */
#pragma once

#include "daemon/registry/registry.h"

struct versions {
    struct override **all;
    size_t count;
};

/*
 * Takes ownership of the registry's overrides. One that is unchanged from an earlier version is
 * replaced by that version, so that versions can be compared by address.
 */
void versions_take(struct versions *versions, struct registry *registry);
void versions_clear(struct versions *versions);

/* These compare two registries that have been through versions_take. */
bool versions_differ(const struct registry *old, const struct registry *new);
void versions_log_changes(const struct registry *old, const struct registry *new);
