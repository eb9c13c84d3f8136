/* Help, made from the tables of commands, options and ops. */
#pragma once

#include "client/ovctl/cli.h"

/* Prints the help of the command, or else of its group, or else of the whole program. */
void help_print(const struct cli *cli);
