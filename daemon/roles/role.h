/* A child process, from its own side. Any trouble with the supervisor ends the process. */
#pragma once

#include "base/error.h"
#include "child.pb-c.h"
#include "daemon/common/role_fds.h"

/* Names the process, and ties its whole group's life to the supervisor's. */
void role_begin(const char *name);

/* Waits for a request. The caller frees it with frame_free, and owns *fd. */
Ovd__ChildRequest *role_receive(int *fd);

/* Sends `reply`, with `err` in it unless the verdict is CHILD_DONE. Thread-safe. */
void role_reply(Ovd__ChildReply *reply, Ovd__ChildVerdict verdict, const struct error *err, int fd);

/* Loads a shared object from a descriptor, which must stay open until unloading closes it. */
int role_load_code(int fd, void **library, struct error *err);
void role_unload_code(int fd, void *library);

int role_probe(void);
int role_compiler(void);
int role_planner(void);
int role_executor(void);
int role_trial(void);
int role_store(void);
