/* The shell script that replays a denial, from the folder that `deny repro` writes. */
#pragma once

#include <stdbool.h>

#include "kernels/contract/call.h"

/* The files that the script expects in its own folder. */
#define REPRO_OVERRIDE "override"
#define REPRO_POLICY "policy.yaml"
#define REPRO_CALL "call.json"

/*
 * Returns the script, which the caller frees. `live` is for a failure on a client's own data: the
 * script then takes a file of tensors as its argument.
 */
char *repro_script_make(const struct call *call, enum backend backend, bool live);

/* Quotes `text`, which must not end in a newline, as one printable shell word to be freed. */
char *repro_script_quote(const char *text);
