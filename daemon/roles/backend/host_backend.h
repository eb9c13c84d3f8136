/* The host back end: kernels are C functions, called directly on the clients' memory. */
#pragma once

#include "daemon/roles/backend/backend.h"

extern const struct executor_backend host_backend;
