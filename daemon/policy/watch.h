/*
 * Uses inotify to notice when a path's contents may have changed: the file was written, or a link
 * or folder on the way to it was replaced. Only one thread at a time may use a watch.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct watch {
    int fd; /* readable when there are events; -1 if inotify is unavailable */
    struct watch_point *points;
    size_t count;
    int failure; /* an errno value, if the last watch_arm could not watch everything */
};

enum watch_change {
    WATCH_UNCHANGED,
    WATCH_WRITING, /* the writer has not closed the file */
    WATCH_CHANGED,
};

/* Returns 0, or -1 with errno set. After a failure, the other calls do nothing. */
int watch_open(struct watch *watch);
void watch_close(struct watch *watch);

/*
 * Resolves an absolute path again, watches each part of it, and discards earlier events. Read the
 * file after this call, so that no change is missed. Blocks.
 *
 * Linux does not report a folder's deletion while a process is in it. With `thorough`, each parent
 * folder is watched to catch that, at the cost of waking for its other entries.
 */
void watch_arm(struct watch *watch, const char *path, bool thorough);

/* Reads one buffer of pending events, and returns the last change that concerns the path. */
enum watch_change watch_read(struct watch *watch);
