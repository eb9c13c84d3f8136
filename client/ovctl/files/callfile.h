/* One exact call as JSON: a denial's `call`, and the file that `override check --call` reads. */
#pragma once

#include <jansson.h>

#include "kernels/contract/call.h"

/* Both give a checked call, with each operand in a buffer of its own. */
int callfile_parse(json_t *json, struct call *call, struct error *err);
int callfile_read(const char *path, struct call *call, struct error *err);

/* Prints nothing if `json` is null. */
void callfile_print(const json_t *json);
