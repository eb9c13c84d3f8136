/* The shell script that replays a denial, from the folder that `deny repro` writes. */
#pragma once

#include <stdbool.h>

#include "kernels/contract/call.h"

/* The names that it expects beside it. */
#define SCRIPT_OVERRIDE "override"
#define SCRIPT_POLICY "policy.yaml"
#define SCRIPT_CALL "call.json"

/* With `live`, it takes a file of tensors as its argument. The caller frees the text. */
char *script_make(const struct call *call, enum backend backend, bool live);

/* `text` as one word for a shell, in printable text. It must not end in a newline. The caller frees
 * it. */
char *script_quote(const char *text);
