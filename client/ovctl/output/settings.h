/* A reply's Settings, in the words of a policy file. */
#pragma once

#include <jansson.h>

/* An object of each policy key's text. The caller frees it. */
json_t *settings_as_policy(const json_t *settings);

/* Nothing if they are null. */
void settings_print(const json_t *settings);
