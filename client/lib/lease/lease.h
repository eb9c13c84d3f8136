/* What serves one form: the daemon's answer, which may be no, or the reference. */
#pragma once

#include <sys/queue.h>

#include "client/lib/lease/call_device.h"
#include "client/lib/lease/call_key.h"
#include "ovd.pb-c.h"
#include "proto/ledger.h"

/* Why libovd itself declines. The daemon's reasons come on top. */
#define DECLINED_NO_DAEMON "no_daemon"
#define DECLINED_CAPTURING "capturing"
#define DECLINED_FROZEN "frozen"
#define DECLINED_DEVICE "device"
#define DECLINED_INVALID "invalid"
#define DECLINED_UNSUPPORTED "unsupported"
#define DECLINED_TROUBLE "trouble"

struct lease_tensor {
    uint32_t index; /* in `problem` */
    bool output, updated;
    uint32_t in_place; /* as in `problem` */
    uint64_t bytes;    /* from its first element to the end of its last */
};

/* Constant once it is in the cache, but for the links, `holds` and `pins`. */
struct lease {
    LIST_ENTRY(lease) bucket_link;
    TAILQ_ENTRY(lease) age_link;
    atomic_uint holds;
    struct pins *pins; /* the cache's, which hands them on to the form's next lease; may be NULL */

    uint64_t generation; /* it is void under any other; 0 if the daemon did not give it */
    uint64_t recheck_ns; /* when to ask for something better */
    bool pending;        /* waiting for a verdict may give something better */
    bool repeatable;     /* it was asked for with OVD_CALL_REPEATABLE */
    struct ovd_call_result result;
    struct ledger_record *record; /* a declined one may lack it */
    struct site site;

    /* Unless it declines. */
    char variant[sizeof((struct ledger_record *)0)->variant];
    struct lease_tensor tensors[OVD_MAX_OPERANDS];
    uint64_t launch_timeout_ms;
    void *kernels[OVD_MAX_LAUNCHES];
    bool may_assert;
    struct ovd_problem problem;
    struct ovd_plan plan;

    struct form form;
};

/* None of these needs the lock. */

/* It declines until it is told otherwise. The caller holds it. */
int lease_create(struct task *task, const struct form *form, const struct site_kind *kind,
                 struct lease **lease);
struct lease *lease_hold(struct lease *lease);
void lease_drop(struct lease *lease); /* accepts NULL */

void lease_decline(struct ovd_call_result *result, const char *reason, const char *detail);

/* Whether two leases of one form give the same bits, by whatever route. */
bool lease_has_same_kernel(const struct lease *a, const struct lease *b);

/* The input that an output is written over, or -1. Both are in the call's order. */
int lease_replaced(const struct lease *lease, int tensor);

/* Takes all but the code and the record from the daemon's answer. */
int lease_decode(struct lease *lease, const Ovd__Lease *message, struct error *err);

/* Checks the form against the op's contract and, if it is for that, readies the op's reference. */
int lease_take_reference(struct lease *lease, struct error *err);
