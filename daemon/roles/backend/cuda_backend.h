/* The CUDA back end: one context, one stream, and a wait after each plan. Needs OVD_HAVE_CUDA. */
#pragma once

#include "daemon/roles/backend/backend.h"

extern const struct executor_backend cuda_backend;
