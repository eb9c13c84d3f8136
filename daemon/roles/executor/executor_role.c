/* The executor process: it owns one device, and runs the supervisor's tasks on it one at a time. */
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/children/child.h"
#include "daemon/children/executor/backup_size.h"
#include "daemon/roles/backend/cuda_backend.h"
#include "daemon/roles/backend/host_backend.h"
#include "daemon/roles/backend/progress.h"
#include "daemon/roles/checked_run/checked_run.h"
#include "daemon/roles/executor/held_fds.h"
#include "daemon/roles/role.h"
#include "daemon/roles/sandbox/sandbox.h"
#include "proto/frame.h"

static const struct executor_backend *backend = &host_backend;
static enum backend backend_kind = BACKEND_HOST;
static struct ovd_target target;
static struct executor_shm *shm;
static uint64_t spin_ns;

/* Turns the task's ids into addresses and loaded code. */
static int resolve(const struct task *task, struct execution *execution, Ovd__ChildVerdict *verdict,
                   struct error *err)
{
    const struct held_fd *held;
    int rc = op_find(task->op, &execution->op, err);

    for (int i = 0; !rc && i < execution->op->operand_count; i++) {
        if (!task->problem.operands[i].dtype || task->kind == TASK_TRIAL)
            continue;
        rc = held_fds_use(backend, task->places[i].buffer, &held, verdict, err);
        if (!rc) {
            execution->operands[i] = (char *)held->address + task->places[i].offset;
            execution->in_host_memory[i] = held->kind == SHARED_FD_HOST_MEMORY;
        }
    }
    /* Two buffers may be the same memory, mapped twice. */
    call_share_addresses(&task->problem, execution->operands);
    if (!rc && task->backup) {
        rc = held_fds_use(backend, task->backup, &held, verdict, err);
        execution->backup = rc ? NULL : held->address;
    }
    if (!rc && task->shared_fd) {
        rc = held_fds_use(backend, task->shared_fd, &held, verdict, err);
        execution->code = rc ? NULL : held->address;
    }
    return rc;
}

static int check_deadline(const struct task *task, Ovd__ChildVerdict *verdict, struct error *err)
{
    *verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
    if (clock_now_ns() >= task->deadline_ns)
        return error_set(err, ERR_TIMEOUT, "the deadline passed before the request could start");
    return 0;
}

static void plan_reference(const struct execution *execution, struct ovd_plan *plan)
{
    *plan = (struct ovd_plan){0};
    execution->op->reference[backend_kind].plan(execution->problem, &target, plan);
}

static int run_checked(const struct task *task, struct execution execution,
                       struct check_report *report, double *kernel_us, Ovd__ChildVerdict *verdict,
                       struct error *err)
{
    struct ovd_plan reference_plan;

    plan_reference(&execution, &reference_plan);
    execution.launch_context =
        &(struct check_request){backend, &execution.op->reference[backend_kind], &reference_plan,
                                task->check_options, report};
    return task->kind == TASK_TRIAL
               ? checked_run_trial(&execution, verdict, err)
               : backend->run(&execution, checked_run_audit, kernel_us, verdict, err);
}

static int launch_nothing(const struct execution *execution, const struct plan_memory *memory,
                          double *kernel_us, Ovd__ChildVerdict *verdict, struct error *err)
{
    (void)execution;
    (void)memory;
    (void)err;
    *kernel_us = 0;
    *verdict = OVD__CHILD_VERDICT__CHILD_DONE;
    return 0;
}

/* A back end's `run` puts the backup back before it launches, so this runs it with no kernel. */
static int restore(struct execution execution, double *kernel_us, Ovd__ChildVerdict *verdict,
                   struct error *err)
{
    /*
     * Only the updated outputs need staging. A GPU's back end would copy the other operands to the
     * GPU for nothing, or overwrite them with stale bytes from there.
     */
    for (int i = 0; i < execution.op->operand_count; i++)
        execution.in_host_memory[i] &= op_updates(execution.op, execution.problem, i);
    execution.phase = PHASE_OTHER;
    return backend->run(&execution, launch_nothing, kernel_us, verdict, err);
}

static int run(struct task *task, struct check_report *report, double *kernel_us,
               Ovd__ChildVerdict *verdict, struct error *err)
{
    struct execution execution = {.problem = &task->problem,
                                  .plan = &task->plan,
                                  .phase = PHASE_KERNEL,
                                  .gpu_clock = task->gpu_clock,
                                  .restore = task->restore};
    int rc = resolve(task, &execution, verdict, err);

    if (!rc && task->kind == TASK_RESTORE)
        return restore(execution, kernel_us, verdict, err);
    if (!rc)
        rc = check_deadline(task, verdict, err);
    if (rc)
        return rc;
    if (task->kind != TASK_TRIAL && task->shared_fd && !task->backup &&
        backup_bytes(execution.op, &task->problem))
        return error_set(err, ERR_MEMORY, "there is no memory to back up the output first");
    if (task->kind != TASK_RUN)
        return run_checked(task, execution, report, kernel_us, verdict, err);
    if (!task->shared_fd)
        plan_reference(&execution, &task->plan);
    return backend->run(&execution, backend->launch, kernel_us, verdict, err);
}

static void perform(struct task *task)
{
    Ovd__ChildReply reply = OVD__CHILD_REPLY__INIT;
    Ovd__ChildVerdict verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
    struct check_report report = {0};
    const struct held_fd *held;
    struct error err;
    int rc, fd = -1;

    if (task->kind <= TASK_TRIAL) {
        rc = run(task, &report, &reply.kernel_us, &verdict, &err);
        reply.report = CHILD_BYTES(&report);
        shm->kernel_us = reply.kernel_us;
        if (!rc && task->kind != TASK_TRIAL && mailbox_fill(&shm->results))
            return;
    } else if (task->kind == TASK_MAP) {
        rc = held_fds_use(backend, task->shared_fd, &held, &verdict, &err);
    } else {
        reply.size = task->size;
        rc = backend->allocate(&reply.size, &fd, &err);
    }
    role_reply(&reply, rc ? verdict : OVD__CHILD_VERDICT__CHILD_DONE, &err, rc ? -1 : fd);
    if (fd >= 0)
        close(fd);
}

static bool start(const Ovd__StartExecutor *request, int fd)
{
    Ovd__ChildReply reply = OVD__CHILD_REPLY__INIT;
    struct error err;

    spin_ns = request->spin_ns;
    shm = mmap(NULL, sizeof *shm, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (shm == MAP_FAILED || !child_unpack(request->target, &target, sizeof target))
        return false;
    progress_init(shm);
#if OVD_HAVE_CUDA
    if (request->cuda) {
        backend = &cuda_backend;
        backend_kind = BACKEND_CUDA;
    }
#endif
    bool is_exclusive = false;
    /* The sandbox binds only threads that start later, and the CUDA driver starts some. */
    int rc = sandbox_enter(request->cuda ? SANDBOX_GPU : SANDBOX_HOST_CODE, NULL, NULL, &err);
    if (!rc && backend->open)
        rc = backend->open(request, &is_exclusive, &err);
    reply.exclusive = is_exclusive;
    role_reply(&reply, rc ? OVD__CHILD_VERDICT__CHILD_BROKEN : OVD__CHILD_VERDICT__CHILD_DONE, &err,
               -1);
    return true;
}

/* False if the request is malformed, which ends the process. */
static bool handle_request(const Ovd__ChildRequest *request, int fd)
{
    struct task task = {0};

    if (!shm)
        return request->body_case == OVD__CHILD_REQUEST__BODY_START && start(request->start, fd);
    switch (request->body_case) {
    case OVD__CHILD_REQUEST__BODY_SHARE_FD:
        return held_fds_add(request->share_fd, fd);
    case OVD__CHILD_REQUEST__BODY_REVOKE_FD:
        held_fds_remove(backend, request->revoke_fd);
        return true;
    case OVD__CHILD_REQUEST__BODY_TASK:
        if (request->task.len > sizeof task)
            return false;
        memcpy(&task, request->task.data, request->task.len);
        if (request->task.len != task_bytes(&task))
            return false;
        perform(&task);
        return true;
    default:
        return false;
    }
}

/* Polls the task mailbox until it is filled, the socket is readable, or spin_ns has passed. */
static bool take_from_mailbox(struct task *task)
{
    uint64_t until_ns = clock_now_ns() + spin_ns;

    mailbox_open(&shm->tasks);
    while (!poll(&(struct pollfd){ROLE_SOCKET_FD, POLLIN, 0}, 1, 0) &&
           !mailbox_is_full(&shm->tasks) && clock_now_ns() < until_ns)
        sched_yield();
    if (!mailbox_close(&shm->tasks))
        return false;
    memcpy(task, &shm->task, task_bytes(&shm->task));
    return true;
}

int role_executor(void)
{
    struct task task;

    for (bool good = true; good;) {
        int fd;
        Ovd__ChildRequest *request = role_receive(&fd);

        good = handle_request(request, fd);
        frame_free(request);
        while (good && spin_ns && take_from_mailbox(&task))
            perform(&task);
    }
    return 1;
}

int role_trial(void)
{
    role_volunteer_for_oom_kill();
    return role_executor();
}
