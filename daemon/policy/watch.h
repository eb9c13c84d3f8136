/*
 * Notices when a path may have come to give other contents: the file was written, or a link or
 * folder on the way to it was replaced. One thread at a time may use a watch.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct watch {
    int fd; /* readable when there are events; -1 if inotify is unavailable */
    struct watch_point *points;
    size_t count;
    int failure; /* an errno value, if the last arming left something unwatched */
};

enum watch_change {
    WATCH_UNCHANGED,
    WATCH_WRITING, /* the writer has not closed the file */
    WATCH_CHANGED,
};

/* Returns 0, or -1 with errno set. The other calls then do nothing. */
int watch_open(struct watch *watch);
void watch_close(struct watch *watch);

/*
 * Follows an absolute path afresh and forgets earlier events, so read the file after this, which
 * blocks. A folder's own deletion is not reported while some process is in it; `thorough` catches
 * that from the folders above, at the price of waking for their other entries.
 */
void watch_arm(struct watch *watch, const char *path, bool thorough);

/* Takes some of the waiting events, and gives the last that concerns the path. */
enum watch_change watch_read(struct watch *watch);
