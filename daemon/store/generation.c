#include "daemon/store/generation.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "proto/ledger.h"

/* Random, so that a number from a file that someone removed is not met again in the new one. */
static int write_first_number(int fd)
{
    uint64_t number;

    randombytes_buf(&number, sizeof number);
    number >>= 2;
    return file_write_all(fd, &number, sizeof number);
}

/* Clients of an earlier daemon may have the file mapped, so it never shrinks and is never replaced.
 */
static int prepare_file(int fd, gid_t group, struct error *err)
{
    bool shared = group != (gid_t)-1;
    struct stat info;

    if (fd < 0 || fstat(fd, &info))
        return error_set(err, ERR_SYSTEM, "%m");
    if (!S_ISREG(info.st_mode) || info.st_uid != geteuid() || info.st_nlink != 1)
        return error_set(err, ERR_SYSTEM, "it is not a plain file of the daemon's user");
    /* Written and not only sized: a store to a hole on a full disk would raise SIGBUS. */
    if ((info.st_size < (off_t)sizeof(uint64_t) && write_first_number(fd)) ||
        (shared && fchown(fd, (uid_t)-1, group)) || fchmod(fd, shared ? 0640 : 0600))
        return error_set(err, ERR_SYSTEM, "%m");
    return 0;
}

static int map_file(struct generation *generation, int fd, struct error *err)
{
    char *again = alloc_format("/proc/self/fd/%d", fd);
    int reader = open(again, O_RDONLY | O_CLOEXEC);
    void *number = reader < 0
                       ? MAP_FAILED
                       : mmap(NULL, sizeof(uint64_t), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    int rc = number == MAP_FAILED ? error_set(err, ERR_SYSTEM, "%m") : 0;

    if (!rc)
        *generation = (struct generation){number, reader};
    else if (reader >= 0)
        close(reader);
    free(again);
    return rc;
}

int generation_open(struct generation *generation, const char *socket, gid_t group)
{
    if (generation->number)
        return 0;

    struct error *problem = &generation->problem;
    char *path = alloc_format("%s" GENERATION_SUFFIX, socket);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);

    if (prepare_file(fd, group, problem) || map_file(generation, fd, problem)) {
        error_format(problem, ERR_SYSTEM, "nothing can be leased: %s: %s", path, problem->message);
        text_sanitize(problem->message, false);
    }
    if (fd >= 0)
        close(fd);
    free(path);
    generation_bump(generation);
    return problem->code;
}

void generation_bump(struct generation *generation)
{
    if (generation && generation->number)
        atomic_fetch_add(generation->number, 1);
}
