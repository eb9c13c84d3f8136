/* The keys that `defaults` and rules share. */
#pragma once

#include "daemon/policy/matcher.h"
#include "daemon/policy/policy.h"

#define SETTINGS_KEY_COUNT 12

/* The settings of `defaults`, or of a rule. */
struct settings {
    struct policy_settings values;
    const struct override **own_use; /* values.use, unless that is inherited */
};

/* Names the fields, ready for fields_read. */
void settings_name_fields(struct field fields[SETTINGS_KEY_COUNT]);

/*
 * Changes the settings whose fields are present. `matcher` is the rule's, or NULL for `defaults`.
 * The caller frees own_use, even if this fails.
 */
int settings_read(const struct document *doc, const struct field fields[SETTINGS_KEY_COUNT],
                  const struct registry *registry, const struct matcher *matcher,
                  struct settings *settings);
