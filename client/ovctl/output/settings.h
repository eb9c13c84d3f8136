/* Shows a reply's Settings message with the keys and units of a policy file. */
#pragma once

#include <jansson.h>

/* Returns an object that maps each policy key to its value as text. The caller frees it. */
json_t *settings_as_policy(const json_t *settings);

/* Prints nothing if `settings` is null. */
void settings_print(const json_t *settings);
