/* Help, made from the tables of commands, options and ops. */
#pragma once

#include "client/ovctl/cli.h"

/* For the command, else the group, else the program. */
void help_print(const struct cli *cli);
