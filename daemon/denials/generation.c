#include "daemon/denials/generation.h"

#include <fcntl.h>
#include <pthread.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "proto/generation.h"

#define NUMBER_BYTES ((ssize_t)sizeof(uint64_t))

/* struct generation_page, with `owner` as a robust mutex, so that libc registers the futex. */
struct page {
    _Atomic uint64_t number, file_ctime_ns;
    pthread_mutex_t owner;
};

_Static_assert(offsetof(struct page, owner.__data.__lock) ==
                   offsetof(struct generation_page, owner),
               "the protocol fixes the layout");

/* Never 0. Numbers are random so that none repeats an earlier daemon's, or a half-written one. */
static uint64_t random_number(void)
{
    uint64_t number;

    randombytes_buf(&number, sizeof number);
    return number >> 2 | 1;
}

static int make_page(struct generation *generation, struct error *err)
{
    int fd = memfd_create("ovd-generation", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    struct page *page = MAP_FAILED;
    pthread_mutexattr_t robust;

    if (fd >= 0 && !ftruncate(fd, sizeof *page))
        page = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL)) {
        error_format(err, ERR_SYSTEM, "its copy in memory: %m");
        if (page != MAP_FAILED)
            munmap(page, sizeof *page);
        if (fd >= 0)
            close(fd);
        return ERR_SYSTEM;
    }
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(&page->owner, &robust);
    pthread_mutex_lock(&page->owner);
    page->number = random_number();
    generation->number = &page->number;
    generation->page = fd;
    return 0;
}

/*
 * Copies the number into a mapped file. pread does the store, so a truncated file gives an error
 * instead of SIGBUS. Unlike a write to the file, this needs no room under RLIMIT_FSIZE.
 */
static void copy_number(const struct generation *generation, void *file)
{
    if (file)
        (void)!pread(generation->page, file, NUMBER_BYTES, 0);
}

/* Publishes the file's ctime in the page. Call it after anything that may have changed the file. */
static void note_ctime(const struct generation *generation)
{
    struct stat info;

    if (generation->file && !fstat(generation->reader, &info))
        ((struct page *)generation->number)->file_ctime_ns = generation_ctime_ns(&info);
}

void generation_bump(struct generation *generation)
{
    if (!generation || !generation->number)
        return;
    *generation->number = random_number();
    copy_number(generation, generation->file);
    for (size_t i = 0; i < GENERATION_OLD_FILES; i++)
        copy_number(generation, generation->old_files[i]);
    note_ctime(generation);
}

/* Leaves a random number in the file, so that no lease matches it. */
static void close_old_file(void *file)
{
    if (!file)
        return;
    (void)!getrandom(file, NUMBER_BYTES, GRND_NONBLOCK);
    munmap(file, NUMBER_BYTES);
}

static void *take_file(struct generation *generation)
{
    void *file = generation->file;

    close(generation->writer);
    close(generation->reader);
    generation->file = NULL;
    return file;
}

static void retire_file(struct generation *generation)
{
    void **old = generation->old_files;

    close_old_file(old[GENERATION_OLD_FILES - 1]);
    memmove(old + 1, old, (GENERATION_OLD_FILES - 1) * sizeof *old);
    old[0] = take_file(generation);
}

static bool has_number(const struct generation *generation)
{
    uint64_t number;

    return pread(generation->reader, &number, NUMBER_BYTES, 0) == NUMBER_BYTES &&
           number == *generation->number;
}

static int write_number(const struct generation *generation, int fd, struct error *err)
{
    uint64_t number = *generation->number;

    return pwrite(fd, &number, NUMBER_BYTES, 0) == NUMBER_BYTES ? 0
                                                                : error_set(err, ERR_SYSTEM, "%m");
}

/* Clients of an earlier daemon may be reading the file, so it never shrinks or is replaced. */
static int prepare_file(const struct generation *generation, int fd, gid_t group, struct error *err)
{
    bool shared = group != (gid_t)-1;
    struct stat info;

    if (fd < 0 || fstat(fd, &info))
        return error_set(err, ERR_SYSTEM, "%m");
    if (!S_ISREG(info.st_mode) || info.st_uid != geteuid() || info.st_nlink != 1)
        return error_set(err, ERR_SYSTEM, "it is not a plain file of the daemon's user");
    if ((shared && fchown(fd, (uid_t)-1, group)) || fchmod(fd, shared ? 0640 : 0600))
        return error_set(err, ERR_SYSTEM, "%m");
    return write_number(generation, fd, err);
}

/* On success, `generation` owns `fd`. */
static int map_file(struct generation *generation, int fd, struct error *err)
{
    char *again = alloc_format("/proc/self/fd/%d", fd);
    int reader = open(again, O_RDONLY | O_CLOEXEC);
    void *file = reader < 0 ? MAP_FAILED
                            : mmap(NULL, NUMBER_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    int rc = file == MAP_FAILED ? error_set(err, ERR_SYSTEM, "%m") : 0;

    if (!rc) {
        if (generation->file)
            retire_file(generation);
        generation->file = file;
        generation->writer = fd;
        generation->reader = reader;
    } else if (reader >= 0) {
        close(reader);
    }
    free(again);
    return rc;
}

static int open_file(struct generation *generation, const char *path, gid_t group,
                     struct error *err)
{
    if (!generation->number && make_page(generation, err))
        return err->code;

    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
    if (!prepare_file(generation, fd, group, err) && !map_file(generation, fd, err))
        return 0;
    if (fd >= 0)
        close(fd);
    return err->code;
}

int generation_ensure_file(struct generation *generation, const char *socket, gid_t group,
                           bool *changed)
{
    struct error *problem = &generation->problem;
    char *path = alloc_format("%s" GENERATION_SUFFIX, socket);
    bool in_place = generation->file && file_is_open_at(path, generation->reader);
    int rc = 0;

    *problem = (struct error){0};
    *changed = !in_place || !has_number(generation);
    if (*changed)
        rc = in_place ? write_number(generation, generation->writer, problem)
                      : open_file(generation, path, group, problem);
    if (rc) {
        error_format(problem, rc, "nothing can be leased: %s: %s", path, problem->message);
        text_sanitize(problem->message, false);
    }
    note_ctime(generation);
    free(path);
    return rc;
}

void generation_release_file(struct generation *generation)
{
    if (generation->file && !has_number(generation))
        munmap(take_file(generation), NUMBER_BYTES);
}

void generation_close(struct generation *generation)
{
    bool was_right = generation->file && has_number(generation);

    for (size_t i = 0; i < GENERATION_OLD_FILES; i++) {
        close_old_file(generation->old_files[i]);
        generation->old_files[i] = NULL;
    }
    /* One of the old files may have been renamed back, so restore the current file's number. */
    if (was_right)
        copy_number(generation, generation->file);
    note_ctime(generation);
}
