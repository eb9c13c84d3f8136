/* The supervisor's handle on a child process: starting it, messages, a deadline, and its exit. */
#pragma once

#include <stdbool.h>
#include <uv.h>

#include "base/error.h"
#include "child.pb-c.h"

struct child;

struct child_end {
    bool outside; /* killed or stopped by someone else, so its work is not to blame */
    char how[96]; /* such as "died of signal 11 (Segmentation fault)" */
};

struct child_events {
    /* The reply is borrowed, has a known verdict, and an error unless it is CHILD_DONE. */
    void (*reply)(void *owner, const Ovd__ChildReply *reply, int fd);
    void (*overdue)(void *owner);
    /* The last event: the process is reaped, and the child is freed when this returns. */
    void (*ended)(void *owner, const struct child_end *end);
};

/* Runs this program again as `ovd --role ROLE`, in a process group of its own. */
int child_start(uv_loop_t *loop, const char *role, const struct child_events *events, void *owner,
                struct child **started, struct error *err);

int child_pid(const struct child *child);

/* The caller keeps `fd`, which may be -1. */
void child_send(struct child *child, const Ovd__ChildRequest *request, int fd);

/* Sets the child's deadline, replacing any earlier one. `overdue` is called when it passes. */
void child_set_deadline(struct child *child, uint64_t ms);

/* Kills the process group. No reply follows, and the deadline is cleared. */
void child_kill(struct child *child);

/* For shutdown: kills every child as if from outside, and lets no new one start. */
void child_kill_all(void);
bool child_any_alive(void);

/* Copies a struct out of a message's bytes field. False if the field has another size. */
bool child_unpack(ProtobufCBinaryData bytes, void *object, size_t size);

#define CHILD_BYTES(object) ((ProtobufCBinaryData){sizeof *(object), (uint8_t *)(object)})
