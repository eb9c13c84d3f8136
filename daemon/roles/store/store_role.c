/*
 * The store's child, `ovd --role store`: the only process that opens a database with LMDB. It keeps
 * no state between requests.
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/log.h"
#include "daemon/roles/role.h"
#include "daemon/roles/sandbox/sandbox.h"
#include "daemon/roles/store/database_io.h"
#include "daemon/store/store_channel.h"

/* A task that uses more CPU time than these allow is taken to be looping in a damaged database. */
#define BASE_CPU_S 5
#define BYTES_PER_CPU_S (4 << 20)

static struct store_channel channel = {.socket = ROLE_SOCKET_FD};

static void send_record(const char *id, const void *packed, size_t size)
{
    store_channel_send_record(&channel, id, false, packed, size);
}

static int open_within(int state, const struct store_request *request, struct error *err)
{
    struct stat info;

    if (request->locked.inode && (fstat(state, &info) || info.st_dev != request->locked.device ||
                                  info.st_ino != request->locked.inode))
        return error_set(err, ERR_SYSTEM, "the state folder has been replaced");
    if (request->task == STORE_TASK_REPLACE &&
        (mkdirat(state, request->kind, 0700) ? errno != EEXIST : fsync(state)))
        return error_set(err, ERR_SYSTEM, "%m");

    int folder = openat(state, request->kind, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0)
        return folder;
    if (errno != ENOENT)
        return error_set(err, ERR_SYSTEM, "%m");
    /* The name exists but leads nowhere, as with a link to a disk that is not mounted. */
    if (fstatat(state, request->kind, &info, AT_SYMLINK_NOFOLLOW) == 0)
        return error_set(err, ERR_SYSTEM, "it is a link that leads nowhere");
    return error_set(err, DATABASE_ABSENT, "it is not there");
}

/* Returns the descriptor of the store's folder, or a negative code. */
static int open_folder(const struct store_request *request, struct error *err)
{
    int state = open(request->state, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (state < 0)
        return error_set(err, errno == ENOENT ? DATABASE_ABSENT : ERR_SYSTEM, "%m");

    int folder = open_within(state, request, err);
    close(state);
    return folder;
}

static void limit_cpu(uint64_t seconds)
{
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value.tv_sec = (time_t)seconds}, NULL);
}

static void perform(const struct store_request *request, const struct table *given,
                    struct store_reply *reply)
{
    bool writes = request->task == STORE_TASK_WRITE || request->task == STORE_TASK_REPLACE;
    struct error *err = &reply->result;
    int folder = open_folder(request, err);

    if (folder < 0)
        return;
    setrlimit(RLIMIT_FSIZE, &request->file_size);
    /* Another store child may be running: ovctl's, or that of a daemon that has just died. */
    flock(folder, writes ? LOCK_EX : LOCK_SH);
    limit_cpu(BASE_CPU_S +
              (database_stamp(folder, ".").data.bytes + given->block_bytes) / BYTES_PER_CPU_S);
    if (request->task == STORE_TASK_WRITE)
        database_write(folder, given->list, request->writer, &reply->database, err);
    else if (request->task == STORE_TASK_REPLACE)
        database_replace(folder, store_kind_by_name(request->kind), given->list, request->writer,
                         request->set_aside, &reply->database, err);
    else
        database_read(folder, store_kind_by_name(request->kind),
                      request->task == STORE_TASK_LOAD ? send_record : NULL, &reply->database, err);
    limit_cpu(0);
    close(folder);
}

int role_store(void)
{
    struct store_request request;
    struct error err;

    if (sandbox_enter(SANDBOX_STORE, NULL, NULL, &err)) {
        log_error("%s", err.message);
        return 1;
    }
    /*
     * The parent reads death by these signals as a damaged database. A sanitizer's handlers would
     * report a bug instead.
     */
    signal(SIGSEGV, SIG_DFL);
    signal(SIGBUS, SIG_DFL);
    signal(SIGFPE, SIG_DFL);
    for (;;) {
        struct table given = {0};

        store_channel_receive(&channel, &request, sizeof request);
        store_channel_receive_records(&channel, &given);
        if (channel.failed)
            return 0;

        struct store_reply reply = {.database = request.database};
        perform(&request, &given, &reply);
        table_clear(&given);
        store_channel_end_records(&channel);
        store_channel_send(&channel, &reply, sizeof reply);
    }
}
