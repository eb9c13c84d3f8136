/* Fetches denials page by page, in order of id, from the daemon or from the folder in --state. */
#pragma once

#include "client/ovctl/cli.h"

/*
 * Calls `visit` for each denial whose id begins with `prefix`. `visit` only borrows it. A guard's
 * denial has its script only with `scripts`.
 */
int denials_visit(const struct cli *cli, const char *prefix, bool scripts,
                  void (*visit)(void *context, json_t *denial), void *context, struct error *err);
