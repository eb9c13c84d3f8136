#include "client/run/autostart.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "client/lib/ovd.h"
#include "client/run/spawn_daemon.h"
#include "proto/socket_path.h"

#define ANSWER_TIMEOUT_MS 5000
/* Most of a start goes to the driver, which can take this long to wake a machine's GPUs. */
#define START_TIMEOUT_S 60
#define POLL_US 10000
/* After `ovd &`, the user's own daemon has this long to claim the socket. */
#define HEAD_START_US 200000

struct start {
    char socket[PATH_MAX];
    char *log_path;
    int log; /* the process that holds its flock is the one that may start a daemon */
    uint64_t deadline_ns;
};

static int reach(struct error *err)
{
    ovd_client *client;
    int rc = ovd_connect(NULL, ANSWER_TIMEOUT_MS, &client);

    ovd_close(client);
    return rc ? error_set(err, rc, "%s", ovd_last_error()) : 0;
}

/*
 * A daemon that is stopping drops the connection. The machine's daemon may be closed to this user,
 * who may still have one of their own.
 */
static bool is_absent(int rc)
{
    return rc == ERR_NO_DAEMON || rc == ERR_DISCONNECTED || rc == ERR_PERMISSION;
}

/* Whether a daemon holds the lock file whose path is `stem` and `suffix` joined. */
static bool is_locked(const char *stem, const char *suffix)
{
    struct flock lock = {.l_type = F_WRLCK};
    char *path = alloc_format("%s%s", stem, suffix);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    bool locked = fd >= 0 && fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;

    if (fd >= 0)
        close(fd);
    free(path);
    return locked;
}

static int open_log(struct start *start, struct error *err)
{
    char folder[PATH_MAX];
    bool in_tmp = socket_path_of_user(start->socket, sizeof start->socket);

    text_copy(folder, sizeof folder, start->socket);
    if (file_make_folders(dirname(folder), 0700, err) ||
        (in_tmp && socket_path_check_folder(start->socket, err)))
        return error_set(err, ERR_SYSTEM, "cannot make a socket for the daemon: %s", err->message);
    start->log_path = alloc_format("%s.log", start->socket);
    start->log = open(start->log_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    return start->log < 0 ? error_set(err, ERR_SYSTEM, "%s: %m", start->log_path) : 0;
}

/* A daemon that cannot start says why in its last line. */
static int explain_exit(const struct start *start, struct error *err)
{
    static const char PREFIX[] = "ovd: ";
    char tail[ERROR_MESSAGE_BYTES] = "";
    off_t from = lseek(start->log, 0, SEEK_END) - (off_t)sizeof tail + 1;
    ssize_t length = pread(start->log, tail, sizeof tail - 1, from > 0 ? from : 0);

    if (length <= 0)
        return error_set(err, ERR_SYSTEM, "the daemon ended as it started, and gave no reason");
    tail[length - 1] = '\0';

    const char *line = strrchr(tail, '\n');
    line = line ? line + 1 : tail;
    if (strncmp(line, PREFIX, strlen(PREFIX)) == 0)
        line += strlen(PREFIX);
    return error_set(err, ERR_SYSTEM, "the daemon cannot start: %s", line);
}

static int pause_unless_late(const struct start *start, struct error *err)
{
    if (!clock_ms_until(start->deadline_ns))
        return error_set(err, ERR_TIMEOUT, "the daemon at %s has not answered in %d s",
                         start->socket, START_TIMEOUT_S);
    usleep(POLL_US);
    return 0;
}

/* `state` is NULL for the default. */
static int spawn_and_wait(const struct start *start, const char *state, struct error *err)
{
    pid_t daemon;
    int rc = spawn_daemon(start->log_path, state, &daemon, err);

    while (!rc && is_absent(rc = reach(err)))
        rc = waitpid(daemon, NULL, WNOHANG) ? explain_exit(start, err)
                                            : pause_unless_late(start, err);
    return rc;
}

/*
 * The machines of a cluster often share a home folder, and a state folder takes one daemon. So all
 * but the first machine get a folder of their own.
 */
static int start_with_free_state(const struct start *start, struct error *err)
{
    char *usual = file_of_user_state();
    int rc = spawn_and_wait(start, NULL, err);
    struct utsname machine;

    if (rc == ERR_SYSTEM && usual && is_locked(usual, "/lock") && uname(&machine) == 0) {
        char *own = alloc_format("%s-%s", usual, machine.nodename);

        rc = spawn_and_wait(start, own, err);
        if (!rc)
            fprintf(stderr, "ovd: another daemon has %s, so this one keeps its state in %s\n",
                    text_sanitize(usual, false), text_sanitize(own, false));
        free(own);
    }
    free(usual);
    return rc;
}

/* While the socket's lock is held, a daemon is starting or stopping there. */
static int start_or_wait(const struct start *start, struct error *err)
{
    int rc;

    usleep(HEAD_START_US);
    while (is_absent(rc = reach(err))) {
        if (flock(start->log, LOCK_EX | LOCK_NB) == 0 && !is_locked(start->socket, ".lock"))
            return start_with_free_state(start, err);
        if (pause_unless_late(start, err))
            return err->code;
    }
    return rc;
}

int autostart_daemon(struct error *err)
{
    struct start start = {.log = -1, .deadline_ns = clock_after_ms(START_TIMEOUT_S * 1000ULL)};
    int rc = reach(err);

    if (!is_absent(rc))
        return rc;
    if (socket_path_from_environment())
        return error_set(err, rc, "%s. Start it, or unset OVD_SOCKET to have one started for you",
                         err->message);
    rc = open_log(&start, err);
    if (!rc)
        rc = start_or_wait(&start, err);
    if (start.log >= 0)
        close(start.log);
    free(start.log_path);
    return rc;
}
