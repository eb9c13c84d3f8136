/*
 * A lease says how to serve calls with one key: by a loaded kernel, isolated in the daemon, by the
 * op's reference, or not at all (declined).
 */
#pragma once

#include "base/lru_table.h"
#include "client/lib/lease/call_device.h"
#include "client/lib/lease/call_key.h"
#include "proto/ledger.h"

/* The reasons for which libovd itself declines a call. The daemon has more, in proto/reason.h. */
#define DECLINED_NO_DAEMON "no_daemon"
#define DECLINED_CAPTURING "capturing"
#define DECLINED_FROZEN "frozen"
#define DECLINED_DEVICE "device"
#define DECLINED_INVALID "invalid"
#define DECLINED_UNSUPPORTED "unsupported"
#define DECLINED_TROUBLE "trouble"

struct lease_tensor {
    uint32_t index; /* of its operand in `problem` */
    bool output, updated;
    uint32_t in_place; /* 1 plus the operand index of the input that it replaces, or 0 */
    uint64_t bytes;    /* from its first element to the end of its last */
};

/* Once a lease is in the cache, only `item`, `holds` and `history` change. */
struct lease {
    struct lru_item item; /* its place in the cache; must be first */
    atomic_uint holds;
    struct step_history *history; /* or NULL; the cache moves it to the key's next lease */

    uint64_t generation; /* the lease is void under any other; 0 if it is not from a daemon */
    uint64_t recheck_ns; /* when to ask the daemon for something better */
    bool pending;        /* waiting for a verdict may give something better */
    bool repeatable;     /* it was asked for with OVD_CALL_REPEATABLE */
    struct ovd_call_result result;
    struct ledger_record *record; /* may be NULL if the lease declines */
    struct call_device device;
    struct ovd_guard_settings settings; /* the policy's; zeros if it is not from a daemon */

    /* These are set only for a guard. The lease owns `notes`, which may be NULL. */
    bool needs_trial;
    char *notes;

    /* These are set only if the lease does not decline. */
    char variant[sizeof((struct ledger_record *)0)->variant];
    struct lease_tensor tensors[OVD_MAX_OPERANDS];
    uint64_t launch_timeout_ms;
    void *kernels[OVD_MAX_LAUNCHES];
    bool may_assert;
    struct ovd_problem problem;
    struct ovd_plan plan;

    struct call_key key;
};

/* None of these needs the lock. */

/* A new lease has the route OVD_DECLINED. The caller holds it, and must drop it. */
int lease_create(struct api_call *api, const struct call_key *key,
                 const struct call_device_ops *device_ops, struct lease **lease);
struct lease *lease_hold(struct lease *lease);
void lease_drop(struct lease *lease); /* accepts NULL */

void lease_decline(struct ovd_call_result *result, const char *reason, const char *detail);

/* Whether two leases of one key give the same bits: both decline, or both have the same variant. */
bool lease_has_same_kernel(const struct lease *a, const struct lease *b);

/* The input that an in-place output overwrites, or -1. Both are indices in the call's order. */
int lease_replaced(const struct lease *lease, int tensor);
