#include "daemon/monitor/fault_files.h"

#include <dirent.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/monitor/fault_io.h"
#include "daemon/monitor/fault_report.h"

#define FOLDER "jobs"
#define NAME_FORMAT "%u-%u-%08x.faults" /* the user, the pid and a random number */

#define MAX_FILES 8192
#define MAX_FILES_OF_USER 1024

#define SWEEP_MS 250
#define FILES_PER_SWEEP 32
#define CHECK_MS 200 /* the least time between looks at a connected client's file */
#define STOP_TIMEOUT_MS 5000

#define TASKS_WHEN_RELEASED (FAULT_TASK_READ | FAULT_TASK_REMOVE)

struct client_file {
    TAILQ_ENTRY(client_file) link, queue_link;
    uint64_t serial; /* of its client, or 0 once that has no connection */
    unsigned uid, pid, tag;
    unsigned tasks; /* still to start; the file is in the queue while it has any */
    uint64_t check_due_ns;
    struct fault_reading reading;
    char command[CLIENT_COMMAND_BYTES];
    fault_file_created *created; /* NULL if nobody waits for it */
    void *context;
};

struct fault_work {
    uv_work_t work;
    struct fault_files *files;
    struct client_file *file;
    struct fault_io io;
};

static void report_entry(struct fault_files *files, const struct reporter *reporter,
                         const struct fault_entry *entry)
{
    struct ledger_record record = {.fault = entry->fault};

    memcpy(record.class_id, entry->class_id, sizeof record.class_id - 1);
    memcpy(record.shape_class, entry->shape_class, sizeof record.shape_class - 1);
    fault_report_add(files->dispatcher, reporter, &record,
                     FAULT_REPORT_DIED ", while no daemon could see why");
}

static struct fault_io begin_io(const struct fault_files *files, const struct client_file *file,
                                unsigned tasks)
{
    struct fault_io io = {
        tasks, files->folder,
        alloc_format("%s/" NAME_FORMAT, files->folder, file->uid, file->pid, file->tag)};

    memcpy(io.command, file->command, sizeof io.command);
    io.reading = file->reading;
    return io;
}

static void report_created(struct client_file *file, const struct fault_io *io)
{
    fault_file_created *created = file->created;
    struct error err = {0};

    if (io->fd < 0)
        error_format(&err, ERR_SYSTEM, "cannot make a fault file in %s: %s", io->folder,
                     strerror(io->open_errno));
    file->created = NULL;
    if (created)
        created(file->context, io->fd, &err);
    if (io->fd >= 0)
        close(io->fd);
}

static void end_io(struct fault_files *files, struct client_file *file, struct fault_io *io)
{
    struct reporter reporter = {file->uid, (pid_t)file->pid,
                                .may_resume = !fault_io_has_client_ended(io)};

    memcpy(reporter.command, io->command, sizeof reporter.command);
    text_sanitize(reporter.command, false);
    file->reading = io->reading;
    /* Last first, so that a hang is reported ahead of the death that ended it. */
    for (size_t i = io->count; !files->stopped && i > 0; i--)
        report_entry(files, &reporter, &io->entries[i - 1]);
    if (io->tasks & FAULT_TASK_CREATE)
        report_created(file, io);
    if (io->is_gone) {
        if (file->tasks)
            TAILQ_REMOVE(&files->queue, file, queue_link);
        TAILQ_REMOVE(&files->all, file, link);
        free(file);
    }
    free(io->entries);
    free(io->path);
}

static void perform(uv_work_t *work)
{
    fault_io_perform(&((struct fault_work *)work)->io);
}

static void start_next(struct fault_files *files);

static void on_performed(uv_work_t *done, int status)
{
    struct fault_work *work = (struct fault_work *)done;
    struct fault_files *files = work->files;

    (void)status;
    end_io(files, work->file, &work->io);
    free(work);
    files->busy = false;
    start_next(files);
}

/* One file at a time, so that a slow disk blocks only one of the pool's threads. */
static void start_next(struct fault_files *files)
{
    struct client_file *file = TAILQ_FIRST(&files->queue);

    if (!file || files->busy || files->stopped)
        return;

    struct fault_work *work = alloc_zeroed(1, sizeof *work);
    unsigned tasks = file->tasks & FAULT_TASK_CREATE ? FAULT_TASK_CREATE : file->tasks;
    *work = (struct fault_work){.files = files, .file = file, .io = begin_io(files, file, tasks)};
    file->tasks &= ~tasks;
    if (!file->tasks)
        TAILQ_REMOVE(&files->queue, file, queue_link);
    files->busy = true;
    uv_queue_work(files->dispatcher->loop, &work->work, perform, on_performed);
}

static void enqueue(struct fault_files *files, struct client_file *file, unsigned tasks)
{
    if (!file->tasks)
        TAILQ_INSERT_TAIL(&files->queue, file, queue_link);
    file->tasks |= tasks;
    file->check_due_ns = clock_after_ms(CHECK_MS);
    start_next(files);
}

/*
 * Checks connected clients' files for hangs, and removes those whose clients have exited. Files
 * that are visited go to the end of the list, so that all get a turn.
 */
static void on_sweep(uv_timer_t *timer)
{
    struct fault_files *files = timer->data;
    struct client_file *due[FILES_PER_SWEEP], *file;
    uint64_t now_ns = clock_now_ns();
    size_t count = 0;

    if (files->busy)
        return;
    if (TAILQ_EMPTY(&files->all))
        uv_timer_stop(timer);
    TAILQ_FOREACH (file, &files->all, link) {
        if ((!file->serial || now_ns >= file->check_due_ns) && count < FILES_PER_SWEEP)
            due[count++] = file;
    }
    for (size_t i = 0; i < count; i++) {
        TAILQ_REMOVE(&files->all, due[i], link);
        TAILQ_INSERT_TAIL(&files->all, due[i], link);
        enqueue(files, due[i], due[i]->serial ? FAULT_TASK_CHECK : FAULT_TASK_REMOVE);
    }
}

/* Parts a file from its connection. It is removed once its client has exited. Accepts NULL. */
static void detach(struct fault_files *files, struct client_file *file, unsigned tasks)
{
    if (!file)
        return;
    file->serial = 0;
    enqueue(files, file, TASKS_WHEN_RELEASED | tasks);
}

static struct client_file *add(struct fault_files *files, struct client_file value)
{
    struct client_file *file = alloc_zeroed(1, sizeof *file);

    *file = value;
    if (!uv_is_active((uv_handle_t *)&files->sweep))
        uv_timer_start(&files->sweep, on_sweep, SWEEP_MS, SWEEP_MS);
    TAILQ_INSERT_TAIL(&files->all, file, link);
    return file;
}

/*
 * Takes over a file left by an earlier daemon. Its path is rebuilt from the numbers in its name, so
 * no file of another name is ever touched.
 */
static void recover(struct fault_files *files, char *name)
{
    struct client_file file = {.uid = (unsigned)strtoul(name, &name, 10)};

    if (*name != '-')
        return;
    file.pid = (unsigned)strtoul(name + 1, &name, 10);
    if (*name != '-')
        return;
    file.tag = (unsigned)strtoul(name + 1, NULL, 16);

    /* This blocks, because no client may be served until these reports are in force. */
    struct fault_io io = begin_io(files, &file, TASKS_WHEN_RELEASED);
    fault_io_perform(&io);
    end_io(files, add(files, file), &io);
}

void fault_files_start(struct fault_files *files, struct dispatcher *dispatcher,
                       const char *state_folder)
{
    files->dispatcher = dispatcher;
    files->folder = alloc_format("%s/" FOLDER, state_folder);
    TAILQ_INIT(&files->all);
    TAILQ_INIT(&files->queue);
    uv_timer_init(files->dispatcher->loop, &files->sweep);
    files->sweep.data = files;

    DIR *folder = opendir(files->folder);
    if (!folder)
        return;
    for (struct dirent *entry; (entry = readdir(folder));)
        recover(files, entry->d_name);
    closedir(folder);
}

void fault_files_stop(struct fault_files *files)
{
    uint64_t until_ns = clock_after_ms(STOP_TIMEOUT_MS);

    if (!files->folder)
        return;
    /* While the disk is busy the sweep queues nothing, but its timer keeps uv_run returning. */
    while (files->busy && clock_now_ns() < until_ns)
        uv_run(files->dispatcher->loop, UV_RUN_ONCE);
    files->stopped = true;
    uv_timer_stop(&files->sweep);
}

static struct client_file *find(struct fault_files *files, uint64_t serial)
{
    struct client_file *file;

    TAILQ_FOREACH (file, &files->all, link) {
        if (file->serial == serial)
            break;
    }
    return file;
}

int fault_files_check_room(struct fault_files *files, const struct client *client,
                           struct error *err)
{
    const struct client_file *file;
    unsigned count = 0, own = 0;

    if (find(files, client->serial))
        return error_set(err, ERR_INVALID, "a connection may have only one fault file");
    TAILQ_FOREACH (file, &files->all, link) {
        count++;
        own += file->uid == client->peer.uid;
    }
    if (own >= MAX_FILES_OF_USER || count >= MAX_FILES)
        return error_set(err, ERR_LIMIT, "a user may hold %d fault files, and all together %d",
                         MAX_FILES_OF_USER, MAX_FILES);
    return 0;
}

void fault_files_create(struct fault_files *files, const struct client *client,
                        fault_file_created *created, void *context)
{
    struct client_file file = {.serial = client->serial,
                               .uid = client->peer.uid,
                               .pid = (unsigned)client->peer.pid,
                               .tag = randombytes_random(),
                               .created = created,
                               .context = context};

    memcpy(file.command, client->command, sizeof file.command);
    enqueue(files, add(files, file), FAULT_TASK_CREATE);
}

void fault_files_cancel(struct fault_files *files, const void *context)
{
    struct client_file *file;

    TAILQ_FOREACH (file, &files->all, link) {
        if (file->created && file->context == context) {
            file->created = NULL;
            detach(files, file, 0);
        }
    }
}

bool fault_files_has(struct fault_files *files, uint64_t serial)
{
    return find(files, serial) != NULL;
}

void fault_files_release(struct fault_files *files, uint64_t serial)
{
    detach(files, find(files, serial), 0);
}

void fault_files_remove(struct fault_files *files, uint64_t serial)
{
    detach(files, find(files, serial), FAULT_TASK_DROP_DEATHS);
}
