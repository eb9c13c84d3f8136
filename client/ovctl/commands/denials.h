/* Fetches denials page by page, in order of id, from the daemon or from the folder in --state. */
#pragma once

#include "client/ovctl/cli.h"

/* Calls `visit` for each denial whose id begins with `prefix`. `visit` only borrows it. */
int denials_visit(const struct cli *cli, const char *prefix,
                  void (*visit)(void *context, json_t *denial), void *context, struct error *err);
