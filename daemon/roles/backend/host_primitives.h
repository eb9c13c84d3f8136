/* The primitives of a checked run, on the CPU. The neighbour is a thread. */
#pragma once

#include "daemon/roles/backend/primitives.h"

extern const struct primitives host_primitives;
