#include "daemon/policy/watch.h"

#include <errno.h>
#include <limits.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "base/alloc.h"

#define MAX_LINKS 40 /* as in the kernel */
#define EVENT_BUFFER_BYTES 4096

/* Folders are not watched for writes, so a busy file beside the watched one causes no wake-ups. */
#define SELF_EVENTS (IN_DELETE_SELF | IN_MOVE_SELF)
#define ENTRY_EVENTS (IN_CREATE | IN_DELETE | IN_MOVED_FROM | IN_MOVED_TO | IN_ATTRIB)
#define FILE_EVENTS (SELF_EVENTS | IN_MODIFY | IN_CLOSE_WRITE | IN_ATTRIB)

struct watch_point {
    int descriptor;
    char *name; /* the entry that matters in a folder; NULL if only the inode itself does */
};

int watch_open(struct watch *watch)
{
    *watch = (struct watch){.fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC)};
    return watch->fd < 0 ? -1 : 0;
}

static void disarm(struct watch *watch)
{
    for (size_t i = 0; i < watch->count; i++) {
        inotify_rm_watch(watch->fd, watch->points[i].descriptor);
        free(watch->points[i].name);
    }
    watch->count = 0;
    watch->failure = 0;
}

void watch_close(struct watch *watch)
{
    disarm(watch);
    free(watch->points);
    if (watch->fd >= 0)
        close(watch->fd);
}

static bool add_point(struct watch *watch, const char *path, const char *name, uint32_t events)
{
    int descriptor = inotify_add_watch(watch->fd, path, events | IN_MASK_ADD | IN_DONT_FOLLOW);

    if (descriptor < 0) {
        if (errno == ENOSPC || errno == ENOMEM || (errno == EACCES && name))
            watch->failure = errno;
        return false;
    }
    watch->points = alloc_resize(watch->points, watch->count + 1, sizeof *watch->points);
    watch->points[watch->count++] =
        (struct watch_point){descriptor, name ? alloc_string(name) : NULL};
    return true;
}

/*
 * Watches one component of the path. The watch is added before the component is examined, so no
 * change is missed. Returns the length of a link's target, 0 if it is not a link, or -1 if it
 * cannot be read.
 */
static ssize_t watch_entry(struct watch *watch, const char *folder, const char *name,
                           const char *entry, bool last, bool thorough, char target[PATH_MAX])
{
    if (!last && !thorough && add_point(watch, entry, NULL, SELF_EVENTS | IN_ONLYDIR))
        return 0;
    add_point(watch, *folder ? folder : "/", name, ENTRY_EVENTS);

    ssize_t length = readlink(entry, target, PATH_MAX);
    if (length >= 0 || errno != EINVAL)
        return length;
    /* A write through a bind mount or another hard link is reported only on the file itself. */
    add_point(watch, entry, NULL, last ? FILE_EVENTS : SELF_EVENTS);
    return 0;
}

/* Resolves the path as the kernel does. `folder` never holds a link, so ".." needs no care. */
static void follow(struct watch *watch, const char *path, bool thorough)
{
    char *folder = alloc_string(""), *rest = alloc_string(path), *at = rest;
    char target[PATH_MAX];
    ssize_t length = 0;

    for (int links = 0; at && length >= 0 && links <= MAX_LINKS;) {
        const char *name = strsep(&at, "/");
        if (!*name)
            continue;

        char *entry = alloc_format("%s/%s", folder, name);
        length = watch_entry(watch, folder, name, entry, !at, thorough, target);
        if (length <= 0) {
            free(folder);
            folder = entry;
            continue;
        }
        at = alloc_format("%.*s%s%s", (int)length, target, at ? "/" : "", at ? at : "");
        free(entry);
        free(rest);
        rest = at;
        if (*target == '/')
            *folder = '\0';
        links++;
    }
    free(folder);
    free(rest);
}

void watch_arm(struct watch *watch, const char *path, bool thorough)
{
    char stale[EVENT_BUFFER_BYTES];

    if (watch->fd < 0)
        return;
    disarm(watch);
    while (read(watch->fd, stale, sizeof stale) > 0)
        continue;
    follow(watch, path, thorough);
}

static bool concerns_path(const struct watch *watch, const struct inotify_event *event)
{
    for (size_t i = 0; i < watch->count; i++) {
        const struct watch_point *point = &watch->points[i];
        if (point->descriptor == event->wd &&
            (event->len == 0 || (point->name && strcmp(point->name, event->name) == 0)))
            return true;
    }
    return event->mask & IN_Q_OVERFLOW;
}

enum watch_change watch_read(struct watch *watch)
{
    alignas(struct inotify_event) char buffer[EVENT_BUFFER_BYTES];
    ssize_t size = read(watch->fd, buffer, sizeof buffer);
    enum watch_change change = WATCH_UNCHANGED;

    for (ssize_t at = 0; at < size;) {
        const struct inotify_event *event = (const struct inotify_event *)(buffer + at);
        if (concerns_path(watch, event))
            change = event->mask & IN_MODIFY ? WATCH_WRITING : WATCH_CHANGED;
        at += (ssize_t)(sizeof *event + event->len);
    }
    return change;
}
