#include "client/lib/lease/daemon_liveness.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"

#define RETRY_MS 100
#define FILE_CHECK_MS 1000

void daemon_liveness_init(struct daemon_liveness *liveness)
{
    *liveness = (struct daemon_liveness){.probe = -1};
}

void daemon_liveness_close_probe(struct daemon_liveness *liveness)
{
    if (liveness->probe >= 0)
        close(liveness->probe);
    liveness->probe = -1;
}

static void forget_generation(struct daemon_liveness *liveness)
{
    if (!liveness->page)
        return;
    munmap((void *)liveness->page, sizeof *liveness->page);
    close(liveness->file);
    liveness->page = NULL;
}

void daemon_liveness_clear(struct daemon_liveness *liveness)
{
    daemon_liveness_close_probe(liveness);
    forget_generation(liveness);
}

int daemon_liveness_watch(struct daemon_liveness *liveness, int file, int page, struct error *err)
{
    void *memory =
        file < 0 ? MAP_FAILED : mmap(NULL, sizeof *liveness->page, PROT_READ, MAP_SHARED, page, 0);

    if (memory == MAP_FAILED)
        return error_set(err, ERR_SYSTEM, "cannot map the daemon's generation");
    forget_generation(liveness);
    liveness->page = memory;
    liveness->file = file;
    return 0;
}

static uint64_t read_generation(const struct daemon_liveness *liveness)
{
    return liveness->page ? liveness->page->number : 0;
}

/* Switches to the file at `path`, if that is not the open one. False if it cannot be opened. */
static bool reopen_if_replaced(struct daemon_liveness *liveness, const char *path,
                               const struct stat *named)
{
    struct stat held;

    if (!fstat(liveness->file, &held) && named->st_dev == held.st_dev &&
        named->st_ino == held.st_ino)
        return true;

    int file = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (file < 0)
        return false;
    close(liveness->file);
    liveness->file = file;
    return true;
}

/*
 * Whether another daemon may have started on the socket, which shows as a number in the file that
 * differs from the page's. If the file was damaged or replaced, it cannot tell. That counts as yes
 * only if the page's daemon is dead, because a live one repairs the file.
 */
static bool is_superseded(struct daemon_liveness *liveness, const struct endpoint *endpoint,
                          bool alive)
{
    char path[sizeof endpoint->address.sun_path + sizeof GENERATION_SUFFIX];
    uint64_t before = read_generation(liveness), ctime_ns = liveness->page->file_ctime_ns, number;
    struct stat named;

    snprintf(path, sizeof path, "%s" GENERATION_SUFFIX, endpoint->address.sun_path);
    if (!lstat(path, &named) && S_ISREG(named.st_mode)) {
        if (!alive && ctime_ns && ctime_ns != generation_ctime_ns(&named))
            return true;
        if (!reopen_if_replaced(liveness, path, &named))
            return true;
    }
    if (pread(liveness->file, &number, sizeof number, 0) != sizeof number)
        return !alive;
    return number != before && number != read_generation(liveness);
}

uint64_t daemon_liveness_generation(struct daemon_liveness *liveness,
                                    const struct endpoint *endpoint, uint64_t now_ns)
{
    if (!liveness->page)
        return 0;

    /*
     * While the daemon lives, another can start only if its socket and lock file were removed, so
     * the file is checked less often.
     */
    bool alive = liveness->page->owner & FUTEX_TID_MASK;
    if (now_ns >=
        liveness->last_check_ns + (alive ? FILE_CHECK_MS : GENERATION_HANDOVER_MS) * NS_PER_MS) {
        liveness->last_check_ns = now_ns;
        if (is_superseded(liveness, endpoint, alive))
            forget_generation(liveness);
    }
    return read_generation(liveness);
}

void daemon_liveness_note_failure(struct daemon_liveness *liveness, const struct error *why)
{
    bool silent = why->code == ERR_TIMEOUT || why->code == ERR_UNSETTLED;

    liveness->state = silent ? DAEMON_SILENT : DAEMON_GONE;
    liveness->next_try_ns = silent ? 0 : clock_after_ms(RETRY_MS);
    liveness->generation_at_try = read_generation(liveness);
    text_copy(liveness->why, sizeof liveness->why, why->message);
}

void daemon_liveness_note_answer(struct daemon_liveness *liveness)
{
    daemon_liveness_close_probe(liveness);
    liveness->state = DAEMON_ANSWERING;
}

bool daemon_liveness_is_backing_off(const struct daemon_liveness *liveness, uint64_t now_ns)
{
    return liveness->state != DAEMON_ANSWERING && now_ns < liveness->next_try_ns &&
           read_generation(liveness) == liveness->generation_at_try;
}

bool daemon_liveness_may_ask(struct daemon_liveness *liveness, const struct endpoint *endpoint,
                             uint64_t now_ns)
{
    if (liveness->state == DAEMON_ANSWERING)
        return true;
    if (daemon_liveness_is_backing_off(liveness, now_ns))
        return false;
    liveness->next_try_ns = now_ns + RETRY_MS * NS_PER_MS;
    liveness->generation_at_try = read_generation(liveness);

    if (liveness->state == DAEMON_SILENT) {
        int probe = liveness->probe < 0 ? endpoint_probe(endpoint) : liveness->probe;

        liveness->probe = probe < 0 ? -1 : probe;
        if (probe < 0 ? probe != ERR_NO_DAEMON : poll(&(struct pollfd){probe, POLLIN, 0}, 1, 0) < 1)
            return false;
    }
    daemon_liveness_note_answer(liveness);
    return true;
}
