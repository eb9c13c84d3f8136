#include "kernels/launch/host_launch.h"

#include <dlfcn.h>

void *host_launch_open(int fd, int flags)
{
    char path[32];

    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL | flags);
}

int host_launch_prepare(void *library, const struct op *op, const struct ovd_plan *plan,
                        ovd_host_kernel *kernels[OVD_MAX_LAUNCHES], struct error *err)
{
    for (uint32_t i = 0; i < plan->launch_count; i++) {
        const char *name = plan->launches[i].kernel;
        kernels[i] = library ? (ovd_host_kernel *)dlsym(library, name)
                             : op->reference[BACKEND_HOST].host_kernel;
        if (!kernels[i])
            return error_set(err, ERR_DEVICE, "the code has no kernel named %s", name);
    }
    return 0;
}

void host_launch(const struct ovd_plan *plan, ovd_host_kernel *const kernels[OVD_MAX_LAUNCHES],
                 const struct ovd_problem *problem, const struct plan_memory *memory)
{
    union ovd_arg args[OVD_MAX_SLOTS];

    for (uint32_t i = 0; i < plan->launch_count; i++) {
        plan_bind(&plan->launches[i], problem, memory, args);
        kernels[i](args);
    }
}
