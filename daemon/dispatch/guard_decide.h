/* Decides whether a guard's kernel serves a call, from the policy, the denylist and its proof. */
#pragma once

#include "daemon/dispatch/decide.h"
#include "daemon/dispatch/guard_call.h"
#include "daemon/dispatch/route.h"

struct guard_decision {
    struct policy_match match;
    enum candidate_state state;
    struct outcome outcome;
    char detail[FAILURE_DETAIL_BYTES]; /* as in the outcome, but without the name */
    int64_t expires;                   /* the date at which its denial ends, or 0 */
    uint64_t retry_ns;                 /* when its backoff ends, or 0 */
    bool keeps_failing;                /* several trials in a row could not be held */
    Ovd__Proof *proof;                 /* of its class, or NULL */
    const Ovd__TokenRange *range;      /* the part of the proof that covers the call, or NULL */
    struct failure refusal;            /* it has a reason if the policy refuses a slower kernel */
};

struct guard_question {
    uint64_t started_ns;                /* of the request */
    bool repeatable;                    /* as in AskLease */
    const struct policy_match *suppose; /* in place of the policy in force and its bans, or NULL */
};

/* Changes nothing. The caller passes the decision to guard_decide_release. */
void guard_decide(struct dispatcher *dispatcher, const struct guard_call *call,
                  struct guard_question question, struct guard_decision *decision);
void guard_decide_release(struct guard_decision *decision);

/* The rule and settings that the policy in force has for the call. */
struct policy_match guard_decide_match(const struct dispatcher *dispatcher,
                                       const struct guard_call *call);

/* Changes the decision so that the kernel serves. */
void guard_decide_serve(const struct guard_call *call, struct guard_decision *decision);

/* What a fault report of the call's class is found by. The result points into the call. */
struct route_subject guard_decide_subject(struct dispatcher *dispatcher,
                                          const struct guard_call *call);
struct route guard_decide_route(struct dispatcher *dispatcher, const struct guard_call *call,
                                const struct guard_decision *decision);

/* The rule's settings as they apply to a guard, and the same as a client gets them. */
struct policy_settings guard_decide_fit(struct policy_match match);
Ovd__Settings guard_decide_settings(const struct guard_decision *decision);
