/* Launches a plan behind the slow producer (producer.h). */
#pragma once

#include "daemon/roles/backend/backend.h"
#include "kernels/launch/cuda_launch.h"

int cuda_producer_open(struct error *err);

/* Like cuda_launch, with execution->producer ahead of each launch that may start early. */
CUresult cuda_producer_launch(const struct execution *execution,
                              const CUfunction kernels[OVD_MAX_LAUNCHES],
                              const struct plan_memory *memory, CUstream stream);
