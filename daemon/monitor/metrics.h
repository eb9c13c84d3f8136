/* The daemon's state in Prometheus's text format. No label takes its values from a client. */
#pragma once

#include "daemon/monitor/monitor.h"

/* The caller frees it. Leased calls count only as far as ledger_counts_step has read them. */
char *metrics_text(const struct monitor *monitor);
