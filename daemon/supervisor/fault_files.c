#include "daemon/supervisor/fault_files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/text.h"
#include "daemon/supervisor/report.h"
#include "proto/fault_file.h"

#define FOLDER "jobs"
#define NAME_FORMAT "%u-%u-%08x.faults" /* the user, the pid and a random number */

#define MAX_FILES 8192
#define MAX_FILES_OF_USER 1024

#define SWEEP_MS 250
#define FILES_PER_SWEEP 32

struct client_file {
    TAILQ_ENTRY(client_file) link;
    uint64_t serial; /* of its client, or 0 once that has no connection */
    unsigned uid, pid, tag;
};

/* The caller frees it. */
static char *path_of(const struct daemon *daemon, const struct client_file *file)
{
    return alloc_format("%s/" NAME_FORMAT, daemon->fault_files.folder, file->uid, file->pid,
                        file->tag);
}

static int open_file(const struct daemon *daemon, const struct client_file *file, int flags)
{
    char *path = path_of(daemon, file);
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | flags, 0600);

    free(path);
    return fd;
}

static void report_entry(struct daemon *daemon, const struct reporter *reporter,
                         const struct fault_entry *entry)
{
    struct ledger_record record = {.fault = entry->fault};

    memcpy(record.class_id, entry->class_id, sizeof record.class_id - 1);
    memcpy(record.shape_class, entry->shape_class, sizeof record.shape_class - 1);
    report_add(daemon, reporter, &record, REPORT_DIED ", while no daemon could see why");
}

/* Each entry is erased once it is reported, so that a report which is cleared stays cleared. */
static void collect(struct daemon *daemon, const struct client_file *file, int fd, bool deaths)
{
    static const char ERASED[offsetof(struct fault_entry, class_id)];
    struct reporter reporter = {file->uid, (pid_t)file->pid};
    struct fault_file *contents = malloc(sizeof *contents);
    ssize_t size = contents ? pread(fd, contents, sizeof *contents, 0) : 0;

    if (size >= (ssize_t)sizeof contents->command) {
        memcpy(reporter.command, contents->command, sizeof reporter.command - 1);
        text_sanitize(reporter.command, false);
    }
    for (size_t i = 0, at = offsetof(struct fault_file, entries);
         (ssize_t)(at + sizeof(struct fault_entry)) <= size;
         at += sizeof(struct fault_entry), i++) {
        const struct fault_entry *entry = &contents->entries[i];

        if (entry->fault || (deaths && entry->thread & FUTEX_OWNER_DIED)) {
            report_entry(daemon, &reporter, entry);
            (void)!pwrite(fd, ERASED, sizeof ERASED, (off_t)at);
        }
    }
    free(contents);
}

static void remove_file(struct daemon *daemon, struct client_file *file)
{
    char *path = path_of(daemon, file);

    unlink(path);
    free(path);
    TAILQ_REMOVE(&daemon->fault_files.all, file, link);
    free(file);
}

/* Reads and removes a file whose client has gone. With `always`, it reads any other too. */
static void visit(struct daemon *daemon, struct client_file *file, bool always)
{
    int fd = open_file(daemon, file, 0);
    bool has_gone = fd < 0 ? errno == ENOENT : flock(fd, LOCK_EX | LOCK_NB) == 0;

    if (fd >= 0) {
        if (has_gone || always)
            collect(daemon, file, fd, true);
        close(fd);
    }
    if (has_gone)
        remove_file(daemon, file);
}

/* Files take turns, by going to the end of the list. */
static void on_sweep(uv_timer_t *timer)
{
    struct daemon *daemon = timer->data;
    struct client_file *due[FILES_PER_SWEEP], *file;
    size_t count = 0;

    TAILQ_FOREACH (file, &daemon->fault_files.all, link) {
        if (!file->serial && count < FILES_PER_SWEEP)
            due[count++] = file;
    }
    if (!count)
        uv_timer_stop(timer);
    for (size_t i = 0; i < count; i++) {
        TAILQ_REMOVE(&daemon->fault_files.all, due[i], link);
        TAILQ_INSERT_TAIL(&daemon->fault_files.all, due[i], link);
        visit(daemon, due[i], false);
    }
}

static void orphan(struct daemon *daemon, struct client_file *file)
{
    uv_timer_t *sweep = &daemon->fault_files.sweep;

    file->serial = 0;
    visit(daemon, file, true);
    if (!daemon->stopping && !uv_is_active((uv_handle_t *)sweep))
        uv_timer_start(sweep, on_sweep, SWEEP_MS, SWEEP_MS);
}

static struct client_file *add(struct daemon *daemon, struct client_file value)
{
    struct client_file *file = alloc_zeroed(1, sizeof *file);

    *file = value;
    TAILQ_INSERT_TAIL(&daemon->fault_files.all, file, link);
    return file;
}

/* The path is made anew from the numbers, so no file of another name is ever touched. */
static void adopt(struct daemon *daemon, char *name)
{
    struct client_file file = {.uid = (unsigned)strtoul(name, &name, 10)};

    if (*name != '-')
        return;
    file.pid = (unsigned)strtoul(name + 1, &name, 10);
    if (*name != '-')
        return;
    file.tag = (unsigned)strtoul(name + 1, NULL, 16);
    orphan(daemon, add(daemon, file));
}

void fault_files_start(struct daemon *daemon)
{
    struct fault_files *files = &daemon->fault_files;

    files->folder = alloc_format("%s/" FOLDER, daemon->state_folder);
    TAILQ_INIT(&files->all);
    uv_timer_init(daemon->dispatcher.loop, &files->sweep);
    files->sweep.data = daemon;

    DIR *folder = opendir(files->folder);
    if (!folder)
        return;
    for (struct dirent *entry; (entry = readdir(folder));)
        adopt(daemon, entry->d_name);
    closedir(folder);
}

void fault_files_stop(struct daemon *daemon)
{
    if (daemon->fault_files.folder)
        uv_timer_stop(&daemon->fault_files.sweep);
}

static struct client_file *find(struct daemon *daemon, uint64_t serial)
{
    struct client_file *file;

    TAILQ_FOREACH (file, &daemon->fault_files.all, link) {
        if (file->serial == serial)
            break;
    }
    return file;
}

static int check_room(const struct client *client, struct error *err)
{
    const struct client_file *file;
    unsigned count = 0, own = 0;

    if (find(client->daemon, client->serial))
        return error_set(err, ERR_INVALID, "a connection may have only one fault file");
    TAILQ_FOREACH (file, &client->daemon->fault_files.all, link) {
        count++;
        own += file->uid == client->peer.uid;
    }
    if (own >= MAX_FILES_OF_USER || count >= MAX_FILES)
        return error_set(err, ERR_LIMIT, "a user may hold %d fault files, and all together %d",
                         MAX_FILES_OF_USER, MAX_FILES);
    return 0;
}

int fault_files_create(const struct client *client, struct error *err)
{
    struct daemon *daemon = client->daemon;
    struct client_file file = {.serial = client->serial,
                               .uid = client->peer.uid,
                               .pid = (unsigned)client->peer.pid,
                               .tag = randombytes_random()};

    if (check_room(client, err))
        return err->code;
    mkdir(daemon->fault_files.folder, 0700);

    int fd = open_file(daemon, &file, O_CREAT | O_EXCL);
    if (fd < 0)
        return error_set(err, ERR_SYSTEM, "cannot make a fault file in %s: %m",
                         daemon->fault_files.folder);
    add(daemon, file);
    flock(fd, LOCK_EX | LOCK_NB);
    (void)!pwrite(fd, client->command, strlen(client->command), 0);
    return fd;
}

bool fault_files_has(struct daemon *daemon, uint64_t serial)
{
    return find(daemon, serial) != NULL;
}

void fault_files_release(struct daemon *daemon, uint64_t serial)
{
    struct client_file *file = find(daemon, serial);

    if (file)
        orphan(daemon, file);
}

void fault_files_remove(struct daemon *daemon, uint64_t serial)
{
    struct client_file *file = find(daemon, serial);

    if (!file)
        return;

    int fd = open_file(daemon, file, 0);
    if (fd >= 0) {
        collect(daemon, file, fd, false);
        close(fd);
    }
    remove_file(daemon, file);
}
