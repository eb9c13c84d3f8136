#pragma once

#include "client/lib/ovd.h"

/* ovd_run, in which no override may run but `only`, unless that is NULL. */
int run_with_only(ovd_client *client, const struct ovd_request *request, const char *only,
                  int timeout_ms, struct ovd_result *result);
