/* The table of ovctl's commands, which drives parsing, dispatch and help. */
#pragma once

#include "client/ovctl/cli.h"

/* Ends with a row that has no name. The first is what a bare `ovctl` runs. */
extern const struct command command_table[];
