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

/* Each entry is erased once it is taken, so that a report which is cleared stays cleared. */
static void take_entries(struct fault_io *io, int fd)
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

        if (!entry->fault && !(entry->thread & FUTEX_OWNER_DIED))
            continue;
        if (entry->fault || !(io->tasks & FAULT_TASK_DROP_DEATHS)) {
            io->entries = alloc_resize(io->entries, io->count + 1, sizeof *entry);
            io->entries[io->count++] = *entry;
        }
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

static void inspect(struct fault_io *io)
{
    int fd = open(io->path, OPEN_FLAGS);

    if (io->tasks & FAULT_TASK_REMOVE)
        io->is_gone = fd < 0 ? errno == ENOENT : flock(fd, LOCK_EX | LOCK_NB) == 0;
    if (fd < 0)
        return;
    if (io->is_gone || io->tasks & FAULT_TASK_READ)
        take_entries(io, fd);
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
