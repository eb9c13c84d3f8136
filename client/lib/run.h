/* ovd_run, which has the daemon run an op on tensors in buffers. */
#pragma once

#include "client/lib/ovd.h"

/* As ovd_run. If `only` is not NULL, it names the one override that may run. */
int run_with_only(ovd_client *client, const struct ovd_request *request, const char *only,
                  int timeout_ms, struct ovd_result *result);
