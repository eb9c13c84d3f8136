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
#define LOOK_MS 1000

void presence_init(struct presence *presence)
{
    *presence = (struct presence){.knock = -1};
}

void presence_stop_knocking(struct presence *presence)
{
    if (presence->knock >= 0)
        close(presence->knock);
    presence->knock = -1;
}

static void forget_generation(struct presence *presence)
{
    if (!presence->page)
        return;
    munmap((void *)presence->page, sizeof *presence->page);
    close(presence->file);
    presence->page = NULL;
}

void presence_clear(struct presence *presence)
{
    presence_stop_knocking(presence);
    forget_generation(presence);
}

int presence_watch(struct presence *presence, int file, int page, struct error *err)
{
    /* The file reads as a page whose daemon has gone. */
    void *memory =
        mmap(NULL, sizeof *presence->page, PROT_READ, MAP_SHARED, page < 0 ? file : page, 0);

    if (memory == MAP_FAILED || file < 0) {
        if (memory != MAP_FAILED)
            munmap(memory, sizeof *presence->page);
        return error_set(err, ERR_SYSTEM, "cannot map the daemon's generation");
    }
    forget_generation(presence);
    presence->page = memory;
    presence->file = file;
    return 0;
}

static uint64_t read_generation(const struct presence *presence)
{
    return presence->page ? presence->page->number : 0;
}

/* Moves on to the file at `path`, if that is another. False if it cannot be opened. */
static bool follow_name(struct presence *presence, const char *path, const struct stat *named)
{
    struct stat held;

    if (!fstat(presence->file, &held) && named->st_dev == held.st_dev &&
        named->st_ino == held.st_ino)
        return true;

    int file = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (file < 0)
        return false;
    close(presence->file);
    presence->file = file;
    return true;
}

/*
 * Whether another daemon may have started on the socket. A file that someone has changed cannot
 * tell, which matters only once the page's daemon is not there to write it again.
 */
static bool is_superseded(struct presence *presence, const struct dial_target *target, bool alive)
{
    char path[sizeof target->address.sun_path + sizeof GENERATION_SUFFIX];
    uint64_t before = read_generation(presence), ctime_ns = presence->page->file_ctime_ns, number;
    struct stat named;

    snprintf(path, sizeof path, "%s" GENERATION_SUFFIX, target->address.sun_path);
    if (!lstat(path, &named) && S_ISREG(named.st_mode)) {
        if (!alive && ctime_ns && ctime_ns != generation_ctime_ns(&named))
            return true;
        if (!follow_name(presence, path, &named))
            return true;
    }
    if (pread(presence->file, &number, sizeof number, 0) != sizeof number)
        return !alive;
    return number != before && number != read_generation(presence);
}

uint64_t presence_generation(struct presence *presence, const struct dial_target *target,
                             uint64_t now_ns)
{
    if (!presence->page)
        return 0;

    /* A daemon that lives can have a successor only if its socket and its lock were removed. */
    bool alive = presence->page->owner & FUTEX_TID_MASK;
    if (now_ns >= presence->last_look_ns + (alive ? LOOK_MS : GENERATION_HANDOVER_MS) * NS_PER_MS) {
        presence->last_look_ns = now_ns;
        if (is_superseded(presence, target, alive))
            forget_generation(presence);
    }
    return read_generation(presence);
}

void presence_lose(struct presence *presence, const struct error *why)
{
    bool silent = why->code == ERR_TIMEOUT || why->code == ERR_UNSETTLED;

    presence->state = silent ? PRESENCE_SILENT : PRESENCE_GONE;
    presence->next_try_ns = silent ? 0 : clock_after_ms(RETRY_MS);
    presence->generation_at_loss = read_generation(presence);
    text_copy(presence->why, sizeof presence->why, why->message);
}

void presence_regain(struct presence *presence)
{
    presence_stop_knocking(presence);
    presence->state = PRESENCE_ANSWERING;
}

bool presence_may_ask(struct presence *presence, const struct dial_target *target, uint64_t now_ns)
{
    if (presence->state == PRESENCE_ANSWERING)
        return true;
    if (now_ns < presence->next_try_ns && read_generation(presence) == presence->generation_at_loss)
        return false;
    presence->next_try_ns = now_ns + RETRY_MS * NS_PER_MS;
    presence->generation_at_loss = read_generation(presence);

    if (presence->state == PRESENCE_SILENT) {
        int knock = presence->knock < 0 ? dial_knock(target) : presence->knock;

        presence->knock = knock < 0 ? -1 : knock;
        if (knock < 0 ? knock != ERR_NO_DAEMON : poll(&(struct pollfd){knock, POLLIN, 0}, 1, 0) < 1)
            return false;
    }
    presence_regain(presence);
    return true;
}
