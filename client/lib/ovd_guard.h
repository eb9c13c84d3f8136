/*
 * libovd's part of a guard: a kernel that the caller has, and that the daemon knows only by its
 * name. ovd's Python package uses these functions. Unlike those of ovd.h, they may change in any
 * release. Errors, deadlines and threads are as in ovd.h, and ovd.proto explains the fields.
 */
#pragma once

#include "ovd.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ovd_guard_call {
    const char *name, *identity, *keys;
    int64_t gpu; /* OVD_HOST, or a GPU as this process numbers them */
};

struct ovd_guard_settings {
    uint64_t compile_timeout_ms, compile_memory_bytes, launch_timeout_ms, trial_memory_bytes;
    uint32_t audit_ppm, audit_auto, allow_nondeterministic;
    char first_call[12];
};

/* ---- In the job ---- */

typedef struct ovd_guard_lease ovd_guard_lease;

struct ovd_guard_answer {
    struct ovd_call_result result;
    struct ovd_guard_settings settings; /* zeros if no daemon answered */
    uint32_t needs_trial, is_pending;   /* the second: waiting may give a verdict */
    char device[48];                    /* the daemon's name for it */
    char notes[8193];
};

/*
 * Asks how a call is to be served, and never waits for a trial. As with ovd_dispatch, a missing
 * daemon is no error: a lease that is held stays, and any other call is declined. The only flag is
 * OVD_CALL_REPEATABLE. Once the client is closed, *lease may only be released.
 */
OVD_API int ovd_guard_ask(ovd_client *client, const struct ovd_guard_call *call, uint64_t flags,
                          int timeout_ms, ovd_guard_lease **lease, struct ovd_guard_answer *answer);
OVD_API ovd_guard_lease *ovd_guard_hold(ovd_guard_lease *lease);
OVD_API void ovd_guard_release(ovd_guard_lease *lease);

/* False once the caller should ask again. */
OVD_API int ovd_guard_is_current(ovd_client *client, const ovd_guard_lease *lease);

/* Whether a denial, a policy or another daemon has come since this answer. */
OVD_API int ovd_guard_is_revoked(ovd_client *client, const ovd_guard_lease *lease);

/* Counts a call, whatever its route. */
OVD_API void ovd_guard_count(const ovd_guard_lease *lease);

struct ovd_guard_launch {
    void *robust, *watched; /* libovd's */
};

/*
 * The next three are for a lease whose route is OVD_LEASED. Call the first two, on one thread,
 * around its kernel, so that a hang or a crash in it is reported. On a GPU, call the third once the
 * kernel's work is queued. A long call that `may_compile` is a hang only if it never returns.
 */
OVD_API struct ovd_guard_launch ovd_guard_enter(ovd_client *client, const ovd_guard_lease *lease,
                                                int may_compile);
OVD_API void ovd_guard_leave(const ovd_guard_lease *lease, struct ovd_guard_launch launch);
OVD_API void ovd_guard_follow(ovd_client *client, const ovd_guard_lease *lease, void *stream);

/* ---- For trials. These start no CUDA, so they take the device by the daemon's name. ---- */

struct ovd_guard_class {
    const char *name, *identity, *keys, *device;
};

enum ovd_guard_turn { OVD_TURN_NOT_NEEDED, OVD_TURN_WAITING, OVD_TURN_GRANTED };

OVD_API int ovd_guard_begin_trial(ovd_client *client, const struct ovd_guard_class *call,
                                  int timeout_ms, enum ovd_guard_turn *turn,
                                  struct ovd_guard_settings *settings);
OVD_API int ovd_guard_extend_trial(ovd_client *client, uint64_t duration_ms, int timeout_ms);

struct ovd_guard_verdict {
    const char *reason, *detail, *evidence, *script, *notes;
    int64_t least_tokens, most_tokens;
    double kernel_us, reference_us;
    uint64_t bytes;
    uint32_t cases, live;
};

OVD_API int ovd_guard_report(ovd_client *client, const struct ovd_guard_class *call,
                             const struct ovd_guard_verdict *verdict, int timeout_ms);

#ifdef __cplusplus
}
#endif
