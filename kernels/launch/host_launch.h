/* Runs a plan on the calling thread. */
#pragma once

#include "kernels/contract/plan.h"

/* dlopen of the shared object in `fd`, with these flags besides RTLD_NOW. */
void *host_launch_open(int fd, int flags);

/* Finds each launch's kernel in `library`, a dlopen handle. If that is NULL, uses the reference. */
int host_launch_prepare(void *library, const struct op *op, const struct ovd_plan *plan,
                        ovd_host_kernel *kernels[OVD_MAX_LAUNCHES], struct error *err);

void host_launch(const struct ovd_plan *plan, ovd_host_kernel *const kernels[OVD_MAX_LAUNCHES],
                 const struct ovd_problem *problem, const struct plan_memory *memory);
