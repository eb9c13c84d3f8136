#include "daemon/monitor/fault_io.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"

#define OPEN_FLAGS (O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK)
#define FILE_BYTES ((off_t)sizeof(struct fault_file))

static void create(struct fault_io *io)
{
    mkdir(io->folder, 0700);
    io->fd = open(io->path, OPEN_FLAGS | O_CREAT | O_EXCL, 0600);
    if (io->fd < 0) {
        io->open_errno = errno;
        io->is_gone = true;
        return;
    }
    flock(io->fd, LOCK_EX | LOCK_NB);
    (void)!pwrite(io->fd, io->command, strlen(io->command), 0);
}

/*
 * An entry is erased once it is taken, so that a report which is cleared stays cleared. One that
 * the client may yet change is left, or the erasure could undo that change.
 */
static void take_entries(struct fault_io *io, int fd, bool skip_crashes)
{
    static const char ERASED[offsetof(struct fault_entry, class_id)];
    struct fault_file *contents = malloc(sizeof *contents);
    ssize_t size = contents ? pread(fd, contents, sizeof *contents, 0) : 0;

    if (size >= (ssize_t)sizeof contents->command)
        memcpy(io->command, contents->command, sizeof io->command - 1);
    for (size_t i = 0, at = offsetof(struct fault_file, entries);
         (ssize_t)(at + sizeof(struct fault_entry)) <= size;
         at += sizeof(struct fault_entry), i++) {
        const struct fault_entry *entry = &contents->entries[i];
        bool may_change = entry->fault && !fault_is_final(entry->fault);

        if (!entry->fault && !(entry->thread & FUTEX_OWNER_DIED))
            continue;
        if (skip_crashes && !may_change && entry->fault != FAULT_HUNG &&
            entry->fault != FAULT_MISMATCH)
            continue;
        if (entry->fault || !(io->tasks & FAULT_TASK_DROP_DEATHS)) {
            io->entries = alloc_resize(io->entries, io->count + 1, sizeof *entry);
            io->entries[io->count++] = *entry;
        }
        if (!may_change || fault_io_has_client_ended(io))
            (void)!pwrite(fd, ERASED, sizeof ERASED, (off_t)at);
    }
    free(contents);
}

/* Blocks can also be allocated past a file's end, where its size does not show them. */
static void truncate_excess(int fd)
{
    struct stat info;

    if (fstat(fd, &info) ||
        (info.st_size <= FILE_BYTES && info.st_blocks * S_BLKSIZE <= 2 * FILE_BYTES))
        return;
    /* Only a file that shrinks is sure to lose them. */
    (void)!ftruncate(fd, FILE_BYTES + 1);
    (void)!ftruncate(fd, FILE_BYTES);
}

/* File times are coarse, so a write just after a read may not show. Each change is read twice. */
static bool is_read_due(struct fault_reading *reading, int fd)
{
    struct stat info;

    if (fstat(fd, &info))
        return false;
    if (info.st_mtim.tv_sec != reading->modified.tv_sec ||
        info.st_mtim.tv_nsec != reading->modified.tv_nsec)
        *reading = (struct fault_reading){info.st_mtim};
    if (reading->reads == 2)
        return false;
    reading->reads++;
    return true;
}

static void inspect(struct fault_io *io)
{
    int fd = open(io->path, OPEN_FLAGS);

    if (io->tasks & FAULT_TASK_REMOVE)
        io->is_gone = fd < 0 ? errno == ENOENT : flock(fd, LOCK_EX | LOCK_NB) == 0;
    if (fd < 0)
        return;
    if (io->is_gone || io->tasks & FAULT_TASK_READ)
        take_entries(io, fd, false);
    else if (is_read_due(&io->reading, fd))
        take_entries(io, fd, true);
    if (io->is_gone)
        unlink(io->path);
    else
        truncate_excess(fd);
    close(fd);
}

void fault_io_perform(struct fault_io *io)
{
    io->fd = -1;
    if (io->tasks & FAULT_TASK_CREATE)
        create(io);
    else
        inspect(io);
}
