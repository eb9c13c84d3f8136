/* The planner process: loads one override's planner, and calls it for each request. */
#include <dlfcn.h>
#include <sys/resource.h>

#include "daemon/children/child.h"
#include "daemon/roles/role.h"
#include "daemon/roles/sandbox/sandbox.h"
#include "ovd_override.h"
#include "proto/frame.h"

/* A planner that allocates without end must fail before the machine does. */
#define DATA_LIMIT_BYTES ((rlim_t)1 << 30)

typedef __typeof__(ovd_make_plan) make_plan_function;

static Ovd__ChildVerdict load(int fd, make_plan_function **make_plan, struct error *err)
{
    void *library;

    if (sandbox_enter(SANDBOX_HOST_CODE, NULL, NULL, err) || role_load_code(fd, &library, err))
        return OVD__CHILD_VERDICT__CHILD_REFUSED;
    *make_plan = dlsym(library, "ovd_make_plan");
    if (*make_plan)
        return OVD__CHILD_VERDICT__CHILD_DONE;
    error_format(err, ERR_INVALID, "the planner does not define ovd_make_plan");
    return OVD__CHILD_VERDICT__CHILD_FAULT;
}

int role_planner(void)
{
    make_plan_function *make_plan = NULL;

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    setrlimit(RLIMIT_DATA, &(struct rlimit){DATA_LIMIT_BYTES, DATA_LIMIT_BYTES});
#endif
    for (;;) {
        Ovd__ChildReply reply = OVD__CHILD_REPLY__INIT;
        struct ovd_problem problem;
        struct ovd_target target;
        struct ovd_plan plan = {0};
        struct error err;
        int fd;
        Ovd__ChildRequest *request = role_receive(&fd);

        if (request->body_case != OVD__CHILD_REQUEST__BODY_MAKE_PLAN ||
            !child_unpack(request->make_plan->problem, &problem, sizeof problem) ||
            !child_unpack(request->make_plan->target, &target, sizeof target))
            return 1;
        frame_free(request);

        Ovd__ChildVerdict verdict =
            make_plan ? OVD__CHILD_VERDICT__CHILD_DONE : load(fd, &make_plan, &err);
        if (make_plan)
            make_plan(&problem, &target, &plan);
        reply.plan = CHILD_BYTES(&plan);
        role_reply(&reply, verdict, &err, -1);
    }
}
