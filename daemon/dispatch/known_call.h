/*
 * What the daemon remembers of each exact call: its rule in the policy, and each override's plan
 * for it. A repeated call then needs no planning. The key is the problem, the device and the user.
 */
#pragma once

#include "daemon/dispatch/variant.h"

/* How many known calls are kept besides those in use. The least recently used goes first. */
#define KNOWN_CALL_MAX_UNUSED 1024

/* The user of a call that nobody has made: it is only planned, to compare with a denial's plan. */
#define KNOWN_CALL_NO_USER ((uid_t)-1)

/* An override's planner: its compiled code, and the process that runs it. Never freed. */
struct override_planner {
    LIST_ENTRY(override_planner) link;
    struct variant *code;
    struct planner process;
};

/* One override as a candidate for one known call, which owns it. */
struct call_candidate {
    struct plan_query query; /* first, so that the planner's callbacks can cast it back */
    struct call_candidate *next;
    struct known_call *known;
    const struct override *override;
    struct override_planner *planner;
    bool unwanted; /* every request behind the work in progress listed the override as unwanted */

    bool asking;             /* the planner has the query */
    bool may_blame;          /* a real call wants the plan, so a planner's failure makes a denial */
    struct backoff backoff;  /* after a planner's failure that made no denial */
    struct ovd_plan *plan;   /* NULL until planned */
    struct variant *variant; /* NULL until planned, and if the planner declined */
    char class_id[STORE_ID_BYTES]; /* the id of its proof; set with `variant` */

    /* The last search for a denial, which holds while the denylist's serial stays the same. */
    uint64_t checked_serial; /* that serial plus 1, or 0 to search again */
    bool denied;
    bool replanning; /* `denied` holds only until a planner has answered; see replan.h */
    struct denial_brief brief;

    /* The last search for a proof, which holds while dispatcher->proof_serial stays the same. */
    uint64_t proof_serial; /* that serial plus 1 */
    Ovd__Proof *proof;     /* of its class; NULL if there is none */
    bool is_covered;       /* by that proof */

    /* Set anew by each call_candidate_status. */
    char denial[STORE_ID_BYTES]; /* the id of the denial that covers it, or "" */
    struct failure refusal;      /* why the policy refuses the override; no reason if it does not */
};

struct known_call {
    struct lru_item item; /* pinned once for each hold */
    struct dispatcher *dispatcher;
    const struct device *device;
    uid_t user;
    struct ovd_problem problem;
    struct shape shape;
    uint64_t policy_serial; /* the policy's serial, plus 1, when `match` was set */
    struct policy_match match;
    bool supposed; /* during a dry run: `match` is made up, and the policy's bans do not count */
    struct call_candidate *candidates;
    LIST_ENTRY(known_call) in_progress_link;
    uint64_t in_progress_since_ns; /* 0 unless it is in dispatcher->in_progress */
};

/* Finds or makes the known call for a checked call. Each get and each hold needs a release. */
struct known_call *known_call_get(struct dispatcher *dispatcher, const struct call *call,
                                  const struct device *device, uid_t user);
void known_call_hold(struct known_call *known);
void known_call_release(struct known_call *known);

/* Forgets the least recently used known call that nothing holds. False if there is none. */
bool known_call_evict_unused(struct dispatcher *dispatcher);

/* The call's rule and settings under the policy in force. */
struct policy_match known_call_match(struct known_call *known);

/* Describes a kernel or planner as used on this call, for finding or making a denial. */
struct denial_target known_call_target(struct known_call *known, const struct variant *code);

/* Makes the candidate if the call has none for this override yet. */
struct call_candidate *known_call_candidate(struct known_call *known,
                                            const struct override *override);
