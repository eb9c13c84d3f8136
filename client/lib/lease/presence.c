#include "client/lib/lease/presence.h"

#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "proto/ledger.h"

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
    if (presence->generation)
        munmap((void *)presence->generation, sizeof *presence->generation);
    presence->generation = NULL;
}

void presence_clear(struct presence *presence)
{
    presence_stop_knocking(presence);
    forget_generation(presence);
}

static ino_t inode_beside(const struct dial_target *target)
{
    char path[sizeof target->address.sun_path + sizeof GENERATION_SUFFIX];
    struct stat info;

    snprintf(path, sizeof path, "%s" GENERATION_SUFFIX, target->address.sun_path);
    return stat(path, &info) ? 0 : info.st_ino;
}

int presence_watch(struct presence *presence, const struct dial_target *target, int fd,
                   struct error *err)
{
    void *memory = mmap(NULL, sizeof *presence->generation, PROT_READ, MAP_SHARED, fd, 0);

    if (memory == MAP_FAILED)
        return error_set(err, ERR_SYSTEM, "cannot map the generation file: %m");
    forget_generation(presence);
    presence->generation = memory;
    presence->inode = inode_beside(target);
    return 0;
}

static uint64_t read_generation(const struct presence *presence)
{
    return presence->generation ? *presence->generation : 0;
}

uint64_t presence_generation(struct presence *presence, const struct dial_target *target,
                             uint64_t now_ns)
{
    /* If the socket's folder was removed, a new daemon bumps a new file, and not this one. */
    if (presence->generation && now_ns >= presence->next_look_ns) {
        ino_t inode = inode_beside(target);

        presence->next_look_ns = now_ns + LOOK_MS * NS_PER_MS;
        if (inode && inode != presence->inode)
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
