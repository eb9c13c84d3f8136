/* Launches a plan on a stream of the current context. */
#pragma once

#include "kernels/contract/plan.h"
#include "kernels/launch/cuda_driver.h"

/* Finds and loads each launch's kernel, so that launching has no slow step left. */
int cuda_launch_prepare(CUmodule module, const struct ovd_plan *plan,
                        CUfunction kernels[OVD_MAX_LAUNCHES], struct error *err);

/* Does not wait or allocate, so a graph can capture it. */
CUresult cuda_launch(const struct ovd_plan *plan, const CUfunction kernels[OVD_MAX_LAUNCHES],
                     const struct ovd_problem *problem, const struct plan_memory *memory,
                     CUstream stream);
