/* The daemon's state in Prometheus's text format. No label takes its values from a client. */
#pragma once

#include "daemon/daemon.h"

/* The caller frees it. Leased calls count as far as they have been harvested. */
char *metrics_text(const struct daemon *daemon);
