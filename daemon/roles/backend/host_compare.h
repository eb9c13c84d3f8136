/* The host back end's `compare`: see primitives.h. */
#pragma once

#include "daemon/roles/backend/check_kernels.h"

struct differences host_compare(const struct comparison *comparison);
