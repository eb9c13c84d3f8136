#include "client/run/spawn_daemon.h"

#include <fcntl.h>
#include <glob.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/file.h"

#define IDLE_STOP "30m"

/* Undoes what a launcher, a debugger or a profiler has set for one job or one rank. */
static void drop_settings_of_job(void)
{
    static const char *const VARIABLES[] = {"CUDA_INJECTION64_PATH", "CUDA_LAUNCH_BLOCKING",
                                            "LD_PRELOAD"};
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    cpu_set_t all;

    for (size_t i = 0; i < ARRAY_COUNT(VARIABLES); i++)
        unsetenv(VARIABLES[i]);
    /* The driver shows a MIG instance only to a process that names it. */
    if (visible && !strstr(visible, "MIG-"))
        unsetenv("CUDA_VISIBLE_DEVICES");
    memset(&all, 0xff, sizeof all);
    sched_setaffinity(0, sizeof all, &all);
}

static void add_to_cuda_path(const char *folder)
{
    const char *earlier = getenv("OVD_CUDA_PATH");
    char *all = alloc_format("%s:%s", earlier ? earlier : "", folder);

    setenv("OVD_CUDA_PATH", all, 1);
    free(all);
}

/* Where there is no CUDA toolkit, NVRTC is among the packages of some Python on the job's PATH. */
static void show_python_packages(void)
{
    const char *path = getenv("PATH");
    char *folders = alloc_string(path ? path : ""), *rest = folders;

    for (const char *folder; (folder = strtok_r(rest, ":", &rest));) {
        char *pattern = alloc_format("%s/../lib/python3*/*-packages", folder);
        glob_t found = {0};

        glob(pattern, 0, NULL, &found);
        for (size_t i = 0; i < found.gl_pathc; i++)
            add_to_cuda_path(found.gl_pathv[i]);
        globfree(&found);
        free(pattern);
    }
    free(folders);
}

/* The daemon holds nothing of the job's, so that a reader of the job's output sees it end. */
static void choose_files(posix_spawn_file_actions_t *actions, const char *log_path)
{
    posix_spawn_file_actions_init(actions);
    posix_spawn_file_actions_addopen(actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(actions, STDOUT_FILENO, log_path,
                                     O_WRONLY | O_APPEND | O_TRUNC | O_NOFOLLOW, 0);
    posix_spawn_file_actions_adddup2(actions, STDOUT_FILENO, STDERR_FILENO);
    posix_spawn_file_actions_addclosefrom_np(actions, STDERR_FILENO + 1);
    posix_spawn_file_actions_addchdir_np(actions, "/");
}

/* In a session of its own, it gets no signal that is meant for the job. */
static void choose_signals(posix_spawnattr_t *attributes)
{
    sigset_t all, none;

    sigfillset(&all);
    sigemptyset(&none);
    posix_spawnattr_init(attributes);
    posix_spawnattr_setsigdefault(attributes, &all);
    posix_spawnattr_setsigmask(attributes, &none);
    posix_spawnattr_setflags(attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
}

int spawn_daemon(const char *log_path, const char *state, pid_t *daemon, struct error *err)
{
    char *program = file_beside_program("ovd");
    char *words[] = {program,       "--idle-stop", IDLE_STOP, state ? "--state" : NULL,
                     (char *)state, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;

    drop_settings_of_job();
    show_python_packages();
    choose_files(&actions, log_path);
    choose_signals(&attributes);

    int number = posix_spawn(daemon, program, &actions, &attributes, words, environ);
    int rc =
        number ? error_set(err, ERR_SYSTEM, "cannot run %s: %s", program, strerror(number)) : 0;

    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    free(program);
    return rc;
}
