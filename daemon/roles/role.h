/* What every child process needs to talk to the supervisor. If that fails, the process exits. */
#pragma once

#include "base/error.h"
#include "child.pb-c.h"
#include "daemon/common/role_fds.h"
#include "daemon/roles/role_mains.h"

/* Names the process, and has its whole process group killed when the supervisor dies. */
void role_begin(const char *name);

/*
 * If the machine runs out of memory, Linux then kills this process rather than the user's job. Call
 * it before entering the sandbox, which forbids it.
 */
void role_volunteer_for_oom_kill(void);

/* Waits for a request. The caller frees it with frame_free, and owns *fd. */
Ovd__ChildRequest *role_receive(int *fd);

/* Sends `reply`, with `err` in it unless the verdict is CHILD_DONE. Thread-safe. */
void role_reply(Ovd__ChildReply *reply, Ovd__ChildVerdict verdict, const struct error *err, int fd);

/* Loads a shared object from a descriptor, which must stay open until unloading closes it. */
int role_load_code(int fd, void **library, struct error *err);
void role_unload_code(int fd, void *library);
