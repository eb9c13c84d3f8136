/* The child that does one compile, and watches the memory that it takes. */
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/units.h"
#include "daemon/roles/compiler/cuda_build.h"
#include "daemon/roles/role.h"
#include "daemon/roles/sandbox/sandbox.h"

#define WATCH_INTERVAL_US 20000

static uint64_t resident_bytes(long pid)
{
    unsigned long long pages = 0;
    char path[48];

    snprintf(path, sizeof path, "/proc/%ld/statm", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    if (fscanf(file, "%*u %llu", &pages) != 1)
        pages = 0;
    fclose(file);
    return pages * (uint64_t)getpagesize();
}

static uint64_t group_resident_bytes(void)
{
    DIR *processes = opendir("/proc");
    pid_t group = getpgrp();
    uint64_t total = 0;

    for (struct dirent *entry; processes && (entry = readdir(processes));) {
        long pid = strtol(entry->d_name, NULL, 10);
        if (pid > 0 && getpgid((pid_t)pid) == group)
            total += resident_bytes(pid);
    }
    if (processes)
        closedir(processes);
    return total;
}

/*
 * Polls the resident memory of the whole process group. An rlimit would not do: it counts address
 * space, applies to each of cc's processes separately, and looks like any other failed compile.
 */
static void *watch_memory(void *limit)
{
    uint64_t limit_bytes = *(const uint64_t *)limit;
    Ovd__ChildReply reply = OVD__CHILD_REPLY__INIT;
    char text[UNITS_TEXT_BYTES];
    struct error err;

    while (group_resident_bytes() <= limit_bytes)
        usleep(WATCH_INTERVAL_US);
    error_format(&err, ERR_LIMIT, "the compile took more than %s of memory",
                 units_format_size(limit_bytes, text));
    role_reply(&reply, OVD__CHILD_VERDICT__CHILD_OVER_MEMORY, &err, -1);
    /* The supervisor kills the group when it reads the reply, but it may be frozen. */
    kill(0, SIGKILL);
    return NULL;
}

static int compile(const Ovd__Compile *job, struct toolchain_output *output,
                   struct footprint *footprint, struct error *err)
{
    if (!job->sm) {
        int rc = toolchain_compile_c(job, output, err);

        if (!rc)
            *footprint = footprint_of_host_code(output->code, output->size);
        return rc;
    }
#if OVD_HAVE_CUDA
    return cuda_build(job, output, footprint, err);
#else
    return error_set(err, ERR_UNSUPPORTED, "ovd was built without the CUDA toolkit");
#endif
}

/* Only the C compiler needs a folder to write in. NVRTC and nvJitLink work in memory. */
static int enter_sandbox(const Ovd__Compile *job, struct error *err)
{
    if (!job->sm && file_make_folders(job->folder, 0700, err))
        return error_set(err, ERR_SYSTEM, "cannot use %s: %m", job->folder);
    return sandbox_enter(SANDBOX_COMPILER, job->sm ? NULL : job->folder, NULL, err);
}

/* Returns the descriptor of the code with its footprint, or a negative code. */
static int build(const Ovd__Compile *job, struct toolchain_output *output, struct error *err)
{
    struct footprint footprint = {0};
    int rc = compile(job, output, &footprint, err);

    return rc ? rc : footprint_attach(output->code, output->size, &footprint, err);
}

int role_compiler(void)
{
    static struct toolchain_output output;
    static Ovd__ChildRequest *request;
    Ovd__ChildReply reply = OVD__CHILD_REPLY__INIT;
    pthread_t watcher;
    struct error err;
    int fd;

    request = role_receive(&fd);
    if (request->body_case != OVD__CHILD_REQUEST__BODY_COMPILE ||
        request->compile->n_defines > OVD_MAX_DEFINES ||
        request->compile->n_kernels > OVD_MAX_LAUNCHES)
        return 1;
    role_volunteer_for_oom_kill();

    int rc = enter_sandbox(request->compile, &err);
    if (!rc && pthread_create(&watcher, NULL, watch_memory, &request->compile->memory_bytes))
        rc = error_set(&err, ERR_SYSTEM, "cannot start a thread to watch the compile");
    if (!rc)
        rc = build(request->compile, &output, &err);
    reply.log = output.log;
    role_reply(&reply,
               rc >= 0             ? OVD__CHILD_VERDICT__CHILD_DONE
               : rc == ERR_INVALID ? OVD__CHILD_VERDICT__CHILD_FAULT
                                   : OVD__CHILD_VERDICT__CHILD_REFUSED,
               &err, rc < 0 ? -1 : rc);
    return 0;
}
