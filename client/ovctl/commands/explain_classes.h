/* The part of `ovctl explain` that lists the daemon's shape classes which match the keys. */
#pragma once

#include "client/ovctl/cli.h"
#include "ovd.pb-c.h"

/*
 * Sets the answer's `classes` to what would serve each, and `classes_omitted` to how many did not
 * fit. A key that the command line leaves out matches anything. `base` gives the device and user.
 */
int explain_classes_add(const struct cli *cli, const Ovd__Explain *base, json_t *answer,
                        struct error *err);

/* Prints nothing if the only class is that of the answer's own shape. */
void explain_classes_print(const json_t *answer);
