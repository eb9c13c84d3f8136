/* The child that owns a device, and does one task at a time on it. */
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/children/child.h"
#include "daemon/roles/backend/backup.h"
#include "daemon/roles/checked_run/checked_run.h"
#include "daemon/roles/executor/held_fds.h"
#include "daemon/roles/role.h"
#include "proto/frame.h"

static const struct executor_backend *backend = &executor_host;
static enum backend backend_kind = BACKEND_HOST;
static struct ovd_target target;
static struct desk *desk;
static uint64_t spin_ns;

uint64_t executor_mark(enum phase phase)
{
    uint64_t now_ns = clock_now_ns();

    desk->progress = (now_ns & ~DESK_PHASE_MASK) | phase;
    return now_ns;
}

void executor_touch_outputs(void)
{
    desk->outputs = 0;
}

static int gather(const struct task *task, struct execution *execution, Ovd__ChildVerdict *verdict,
                  struct error *err)
{
    const struct holding *holding;
    int rc = op_find(task->op, &execution->op, err);

    for (int i = 0; !rc && i < execution->op->operand_count; i++) {
        if (!task->problem.operands[i].dtype || task->kind == TASK_EXAM)
            continue;
        rc = holdings_use(backend, task->places[i].buffer, &holding, verdict, err);
        if (!rc) {
            execution->operands[i] = (char *)holding->address + task->places[i].offset;
            execution->in_host_memory[i] = holding->kind == SHARED_FD_HOST_MEMORY;
        }
    }
    /* Two buffers may be the same memory, mapped twice. */
    call_share_addresses(&task->problem, execution->operands);
    if (!rc && task->backup) {
        rc = holdings_use(backend, task->backup, &holding, verdict, err);
        execution->backup = rc ? NULL : holding->address;
    }
    if (!rc && task->shared_fd) {
        rc = holdings_use(backend, task->shared_fd, &holding, verdict, err);
        execution->code = rc ? NULL : holding->address;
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

static int examine(const struct task *task, struct execution execution, struct check_report *report,
                   double *kernel_us, Ovd__ChildVerdict *verdict, struct error *err)
{
    struct ovd_plan reference_plan;

    plan_reference(&execution, &reference_plan);
    execution.exam = &(struct check_order){backend, &execution.op->reference[backend_kind],
                                           &reference_plan, task->terms, report};
    return task->kind == TASK_EXAM ? exam_hold(&execution, verdict, err)
                                   : backend->run(&execution, exam_audit, kernel_us, verdict, err);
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

static int restore(struct execution execution, double *kernel_us, Ovd__ChildVerdict *verdict,
                   struct error *err)
{
    /* A GPU's back end would copy these to the GPU, or fill them from there with stale bytes. */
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
    int rc = gather(task, &execution, verdict, err);

    if (!rc && task->kind == TASK_RESTORE)
        return restore(execution, kernel_us, verdict, err);
    if (!rc)
        rc = check_deadline(task, verdict, err);
    if (rc)
        return rc;
    if (task->kind != TASK_EXAM && task->shared_fd && !task->backup &&
        backup_bytes(execution.op, &task->problem))
        return error_set(err, ERR_MEMORY, "there is no memory to back up the output first");
    if (task->kind != TASK_RUN)
        return examine(task, execution, report, kernel_us, verdict, err);
    if (!task->shared_fd)
        plan_reference(&execution, &task->plan);
    return backend->run(&execution, backend->launch, kernel_us, verdict, err);
}

static void perform(struct task *task)
{
    Ovd__ChildReply reply = OVD__CHILD_REPLY__INIT;
    Ovd__ChildVerdict verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
    struct check_report report = {0};
    const struct holding *holding;
    struct error err;
    int rc, fd = -1;

    if (task->kind <= TASK_EXAM) {
        rc = run(task, &report, &reply.kernel_us, &verdict, &err);
        reply.report = CHILD_BYTES(&report);
        desk->kernel_us = reply.kernel_us;
        if (!rc && task->kind != TASK_EXAM && tray_fill(&desk->results))
            return;
    } else if (task->kind == TASK_MAP) {
        rc = holdings_use(backend, task->shared_fd, &holding, &verdict, &err);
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
    desk = mmap(NULL, sizeof *desk, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (desk == MAP_FAILED || !child_unpack(request->target, &target, sizeof target))
        return false;
#if OVD_HAVE_CUDA
    if (request->cuda) {
        backend = &executor_cuda;
        backend_kind = BACKEND_CUDA;
    }
#endif
    bool is_exclusive = false;
    int rc = backend->open ? backend->open(request, &is_exclusive, &err) : 0;
    reply.exclusive = is_exclusive;
    role_reply(&reply, rc ? OVD__CHILD_VERDICT__CHILD_BROKEN : OVD__CHILD_VERDICT__CHILD_DONE, &err,
               -1);
    return true;
}

static bool obey(const Ovd__ChildRequest *request, int fd)
{
    struct task task = {0};

    if (!desk)
        return request->body_case == OVD__CHILD_REQUEST__BODY_START && start(request->start, fd);
    switch (request->body_case) {
    case OVD__CHILD_REQUEST__BODY_LEND:
        return holdings_add(request->lend, fd);
    case OVD__CHILD_REQUEST__BODY_RECALL:
        holdings_remove(backend, request->recall);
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

/* Polls the tray until the socket has something, or the time is up. */
static bool take_from_tray(struct task *task)
{
    uint64_t until_ns = clock_now_ns() + spin_ns;

    tray_open(&desk->tasks);
    while (!poll(&(struct pollfd){ROLE_SOCKET_FD, POLLIN, 0}, 1, 0) &&
           !tray_is_full(&desk->tasks) && clock_now_ns() < until_ns)
        sched_yield();
    if (!tray_close(&desk->tasks))
        return false;
    memcpy(task, &desk->task, task_bytes(&desk->task));
    return true;
}

int role_executor(void)
{
    struct task task;

    for (bool good = true; good;) {
        int fd;
        Ovd__ChildRequest *request = role_receive(&fd);

        good = obey(request, fd);
        frame_free(request);
        while (good && spin_ns && take_from_tray(&task))
            perform(&task);
    }
    return 1;
}

/* If the machine runs short of memory, this process is the one to lose. */
int role_trial(void)
{
    FILE *score = fopen("/proc/self/oom_score_adj", "we");

    if (score) {
        fputs("1000", score);
        fclose(score);
    }
    return role_executor();
}
