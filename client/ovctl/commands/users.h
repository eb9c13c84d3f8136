/* Users' names, which ovctl looks up because the daemon must not wait for a directory service. */
#pragma once

#include "client/ovctl/cli.h"
#include "ovd.pb-c.h"

/* The name of the user who ran ovctl, or ran sudo for it, in a static buffer. May be empty. */
char *users_operator(void);

/* Sets the question's user from --user, if that was given. */
int users_ask_as(const struct cli *cli, Ovd__Explain *question, struct error *err);
