/* What is known of each exact problem on each device for each user, kept so that a repeat costs no
 * planning. */
#pragma once

#include "daemon/dispatch/variant.h"

/* Beyond those in use, the most recently used this many are kept. */
#define ENTRY_KEEP 1024

/* The user of an entry that is only to be planned; see replan.h. */
#define ENTRY_NO_USER ((uid_t)-1)

/* One override's standing on one entry. */
struct attempt {
    struct question question; /* first, so that a question leads back to its attempt */
    struct attempt *next;
    struct entry *entry;
    struct planning *planning;
    bool asking;    /* the planner has the question */
    bool may_blame; /* a request to run, and not only to explain, wants the answer */
    bool unwanted;  /* by every request that the entry is pursued for */
    struct setback setback;
    struct ovd_plan *plan;   /* NULL until planned */
    struct variant *variant; /* NULL unless the plan applies */
    uint64_t checked_serial; /* the denylist's serial, plus 1, when the next two were set */
    bool denied;
    bool replanning; /* `denied` stands only until a planner has answered; see replan.h */
    struct verdict verdict;
    char class_id[DENIAL_ID_BYTES]; /* set with `variant` */
    uint64_t proof_serial;          /* the dispatcher's, plus 1, when the next was set */
    Ovd__Proof *proof;              /* NULL if there is none */
    /* Set by each attempt_view. Why the policy refuses it, if it does, and the denial that says so.
     */
    struct failure objection;
    char denial[DENIAL_ID_BYTES];
};

struct entry {
    LIST_ENTRY(entry) bucket_link;
    TAILQ_ENTRY(entry) unused_link;
    LIST_ENTRY(entry) pursued_link;
    struct dispatcher *dispatcher;
    unsigned references;
    const struct device *device;
    uid_t user;
    struct ovd_problem problem;
    struct shape shape;
    uint64_t policy_serial; /* the policy's serial, plus 1, when `match` was set */
    struct policy_match match;
    bool supposed; /* in a dry run: `match` is another policy's, and this one's bans do not count */
    struct attempt *attempts;
    uint64_t pursued_since_ns; /* 0 unless it is in dispatcher->pursued */
};

/* Finds or makes the entry of a checked call. Each call needs an entry_release. */
struct entry *entry_get(struct dispatcher *dispatcher, const struct call *call,
                        const struct device *device, uid_t user);
void entry_hold(struct entry *entry);
void entry_release(struct entry *entry);

/* Forgets the least recently used entry that nothing holds. False if there is none. */
bool entry_evict_unused(struct dispatcher *dispatcher);

/* The rule for it, under the policy now in force. */
struct policy_match entry_match(struct entry *entry);

/* Some of an override's code, as it was used on this entry. */
struct suspect entry_suspect(struct entry *entry, const struct variant *code);

struct attempt *entry_attempt(struct entry *entry, const struct override *override);
