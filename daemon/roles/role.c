#include "daemon/roles/role.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "kernels/launch/host_launch.h"
#include "proto/frame.h"

void role_begin(const char *name)
{
    char title[16];

    snprintf(title, sizeof title, "ovd-%s", name);
    prctl(PR_SET_NAME, title);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* Dumping core would hold up the fallback. A limit of 1 also stops dumps to a pipe. */
    setrlimit(RLIMIT_CORE, &(struct rlimit){1, 1});
    closefrom(ROLE_LIFELINE_FD + 1);
    /* A child is killed and never exits, which would lose what an override's printf had buffered.
     */
    setvbuf(stdout, NULL, _IONBF, 0);

    /*
     * The parent-death signal reaches this process alone. The lifeline reaches its children too:
     * when the pipe's other end closes, the kernel sends SIGKILL to the group, as its SIGIO.
     */
    if (getpgrp() != getpid() || fcntl(ROLE_LIFELINE_FD, F_SETOWN, -getpid()) ||
        fcntl(ROLE_LIFELINE_FD, F_SETSIG, SIGKILL) || fcntl(ROLE_LIFELINE_FD, F_SETFL, O_ASYNC) ||
        fcntl(ROLE_SOCKET_FD, F_SETFD, FD_CLOEXEC)) {
        log_error("--role %s is for the daemon's own use", name);
        _exit(2);
    }
    /* The supervisor may have died before either was set. */
    if (poll(&(struct pollfd){ROLE_LIFELINE_FD, POLLIN, 0}, 1, 0))
        _exit(1);
}

void role_volunteer_for_oom_kill(void)
{
    FILE *file = fopen("/proc/self/oom_score_adj", "we");

    if (file) {
        fputs("1000", file);
        fclose(file);
    }
}

static void leave(const struct error *why)
{
    if (why->code != ERR_DISCONNECTED)
        log_error("a child lost its supervisor: %s", why->message);
    _exit(1);
}

Ovd__ChildRequest *role_receive(int *fd)
{
    struct frame_reader reader;
    ProtobufCMessage *message = NULL;
    struct error err;

    frame_reader_init(&reader, &ovd__child_request__descriptor, FRAME_REPLY_LIMIT_BYTES);
    if (frame_receive(&reader, ROLE_SOCKET_FD, CLOCK_NEVER, &message, fd, &err))
        leave(&err);
    return (Ovd__ChildRequest *)message;
}

void role_reply(Ovd__ChildReply *reply, Ovd__ChildVerdict verdict, const struct error *err, int fd)
{
    static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER;
    Ovd__ChildReply message = *reply;
    Ovd__Error error = OVD__ERROR__INIT;
    struct error failure;

    message.verdict = verdict;
    if (verdict != OVD__CHILD_VERDICT__CHILD_DONE) {
        error.code = (Ovd__ErrorCode)-err->code;
        error.message = (char *)err->message;
        message.error = &error;
    }
    pthread_mutex_lock(&sending);
    if (frame_send(ROLE_SOCKET_FD, &message.base, fd, CLOCK_NEVER, &failure))
        leave(&failure);
    pthread_mutex_unlock(&sending);
}

int role_load_code(int fd, void **library, struct error *err)
{
    *library = host_launch_open(fd, 0);
    return *library ? 0 : error_set(err, ERR_SYSTEM, "cannot load the code: %s", dlerror());
}

void role_unload_code(int fd, void *library)
{
    dlclose(library);
    /* The loader knows code by its /proc/self/fd path, so code that stays loaded keeps `fd`. */
    if (!host_launch_open(fd, RTLD_NOLOAD))
        close(fd);
}
