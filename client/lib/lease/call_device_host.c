/* The call_device for host memory. Kernels are C functions, which the calling thread runs. */
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/text.h"
#include "client/lib/lease/call_device.h"
#include "kernels/launch/host_launch.h"

static int describe(struct call_device *device, struct error *err)
{
    (void)err;
    text_copy(device->name, sizeof device->name, "host0");
    return 0;
}

static int enter(const struct call_device *device, struct error *err)
{
    (void)device, (void)err;
    return 0;
}

static void leave(void)
{
}

static int load(int fd, const struct op *op, void **code, bool *may_assert, struct error *err)
{
    (void)op;
    *may_assert = false;
    *code = NULL;
    if (fd < 0)
        return 0;

    /*
     * dlopen identifies an object by its path, which has the descriptor's number in it. So keep a
     * descriptor open for good, and no other code can get the same path.
     */
    int kept = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (kept < 0)
        return error_set(err, ERR_SYSTEM, "cannot keep the code: %m");
    *code = host_launch_open(kept, 0);
    if (*code)
        return 0;
    close(kept);
    return error_set(err, ERR_SYSTEM, "cannot load the code: %s", dlerror());
}

static int prepare(void *code, const struct op *op, const struct ovd_plan *plan, void **kernels,
                   struct error *err)
{
    return host_launch_prepare(code, op, plan, (ovd_host_kernel **)kernels, err);
}

static int launch(const struct ovd_plan *plan, void *const *kernels,
                  const struct ovd_problem *problem, const struct plan_memory *memory, void *stream,
                  struct error *err)
{
    (void)stream, (void)err;
    host_launch(plan, (ovd_host_kernel *const *)kernels, problem, memory);
    return 0;
}

static bool is_capturing(void *stream)
{
    (void)stream;
    return false;
}

static int copy(void *to, const void *from, uint64_t bytes, void *stream, struct error *err)
{
    (void)stream, (void)err;
    memcpy(to, from, bytes);
    return 0;
}

static int finish(void *stream, struct error *err)
{
    (void)stream, (void)err;
    return 0;
}

static uint32_t fault(const struct call_device *device, bool may_assert)
{
    (void)device, (void)may_assert;
    return 0;
}

const struct call_device_ops call_device_host = {
    BACKEND_HOST, describe, enter, leave, load, prepare, launch, is_capturing, copy, finish, fault};
