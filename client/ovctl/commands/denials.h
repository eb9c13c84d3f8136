/* Going through the denials of the daemon, or of the folder in --state, in order of id. */
#pragma once

#include "client/ovctl/cli.h"

/* Visits those whose ids begin with `prefix`. A denial is borrowed. */
int denials_visit(const struct cli *cli, const char *prefix,
                  void (*visit)(void *context, json_t *denial), void *context, struct error *err);
