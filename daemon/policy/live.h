/* The policy in force: loads the file, follows changes to it, and keeps the last good one. */
#pragma once

#include <uv.h>

#include "daemon/policy/policy.h"

struct live_policy;

/* Every pointer is valid until control returns to the loop. */
struct live_policy_state {
    const struct policy *policy;
    const char *path;  /* absolute; NULL while the shipped policy applies */
    const char *error; /* why the file is not in force; NULL when all is well */
    int64_t loaded;    /* seconds since 1970 */
    uint64_t serial;   /* changes whenever `policy` does */
};

/*
 * Reads the file now, and fails if it is invalid, or missing and `required`. With no file, the
 * shipped policy applies until one appears. Later reads happen off the loop, and nothing polls.
 */
int live_policy_open(uv_loop_t *loop, const char *path, bool required,
                     const struct registry *registry, struct live_policy **live, struct error *err);

/* Accepts NULL. Memory is released once the loop has run, and the registry must last till then. */
void live_policy_close(struct live_policy *live);

const struct live_policy_state *live_policy_state(const struct live_policy *live);

/*
 * Reads the file again, starting after this call. `done`, which may be NULL, then runs exactly
 * once, never before this returns, and finds the result in the state. Closing runs it early.
 */
void live_policy_reload(struct live_policy *live, void (*done)(void *context), void *context);
