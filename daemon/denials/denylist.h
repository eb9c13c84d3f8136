/* The denylist: finds the denial that covers a call, and adds, lists and removes denials. */
#pragma once

#include "daemon/common/failure.h"
#include "daemon/denials/denial_index.h"
#include "daemon/denials/generation.h"
#include "daemon/store/store.h"

#define DENYLIST_EVIDENCE_LIMIT_BYTES 4096
#define DENYLIST_NOTE_LIMIT_BYTES 1024
#define DENYLIST_PAGE_DENIALS 200
#define DENYLIST_ANY_USER ((uid_t)-1)

/* Listing needs only `store` and `now` to be set. Everything else needs denylist_open first. */
struct denylist {
    struct store *store;
    /* Every lookup and listing uses this time, so a listing shows exactly what is enforced. */
    struct clock_reading now;
    uint64_t serial;                 /* changes whenever a denial is added or ends */
    struct generation *generation;   /* bumped with the serial; may be NULL */
    const struct policy *policy;     /* NULL until policy_bans_sync */
    char (*ban_ids)[STORE_ID_BYTES]; /* one for each entry of the policy's `deny` list */
    struct denial_index index;
};

/* What a client has told of its guard's failure. */
struct guard_failure {
    Ovd__GuardOwner owner;
    const char *detail; /* whole, since that of a struct failure may be cut short */
    const char *script;
    bool live;
};

/* What a denial is made for or looked up by: compiled code of an override, a device and a shape. */
struct denial_target {
    const struct override *override;
    const char *variant; /* the hash of the compiled code */
    bool planner;        /* the code is the planner, so denying it denies the whole override */
    const struct machine *machine;
    const struct device *device;
    const struct shape *shape;
    /* Stored in the denial so that the failure can be reproduced. Both may be NULL. */
    const struct ovd_problem *problem;
    const struct policy_settings *settings;
    const char *live_plan_hash;        /* NULL unless the code failed on a client's own data */
    const struct guard_failure *guard; /* set to make a denial of a guard */
};

/* The few fields of a denial that are needed to decide a call and to explain the decision. */
struct denial_brief {
    char id[STORE_ID_BYTES];
    char reason[32];
    char detail[FAILURE_DETAIL_BYTES];
    int64_t expires;
};

/* Builds the index from list->store, which must be open. */
void denylist_open(struct denylist *list, struct clock_reading now);

/* Invalidates every cached decision and every lease, by changing the serial and the generation. */
void denylist_note_change(struct denylist *list);

/* Sets list->now, and ends timed denials. If the date was set back, it restores them. */
void denylist_follow_clock(struct denylist *list, struct clock_reading now);

/* Finds a ban in force that covers the call. If `origin` is NULL, the policy's bans are ignored. */
bool denylist_find_ban(struct denylist *list, const struct override *override,
                       const struct shape *shape, const struct origin *origin,
                       struct denial_brief *brief);

/*
 * Finds a denial in force of the target's class, or else of its whole variant. It ignores denials
 * such as `slower`, which only record what the policy refused and which a setting can overrule.
 */
bool denylist_find(struct denylist *list, const struct denial_target *target,
                   struct denial_brief *brief);

/*
 * Finds a live denial of any variant with the same code hash as the target's override. A rebuilt
 * variant gets a new trial, but a trial would not find a failure that only a client's data caused.
 * So such a denial covers the code's other variants too, if `is_of_plan` says that the plan is
 * unchanged. If `is_of_plan` is NULL, plans are not compared.
 */
typedef bool denylist_plan_test(void *context, const Ovd__Denial *denial);
bool denylist_find_by_code(struct denylist *list, const struct denial_target *target,
                           denylist_plan_test *is_of_plan, void *context,
                           struct denial_brief *brief);

enum denylist_scope { DENY_CLASS, DENY_VARIANT };

/* Computes the id that a denial of the target would have. A class's proof has the same id. */
void denylist_id(const struct denial_target *target, enum denylist_scope scope,
                 char id[STORE_ID_BYTES]);

/* Whether a denial with this id and reason is stored, expired or not. */
bool denylist_has(struct denylist *list, const char *id, const char *reason);

/* The denial with the target's id, expired or not, or NULL. Free it with frame_free. */
Ovd__Denial *denylist_get(struct denylist *list, const struct denial_target *target,
                          enum denylist_scope scope);

/*
 * Iterates over the denials in force whose ids begin with `prefix`. Pass NULL for the first. Each
 * call frees `previous`, and the last returns NULL.
 */
Ovd__Denial *denylist_next_in_force(struct denylist *list, const char *prefix,
                                    Ovd__Denial *previous);

/* Stores a denial that this daemon has just made, and logs an event for it. */
struct denial_brief denylist_put_new(struct denylist *list, Ovd__Denial denial);

/*
 * Fills in the id and times of a ban from denial_new_ban, without storing it. A `duration_s` of 0
 * means no end. An existing ban of the same pattern may be extended, but is never shortened: if it
 * lasts longer, the new ban keeps its end and this returns false.
 */
bool denylist_prepare_ban(struct denylist *list, Ovd__Denial *ban, int64_t duration_s);

enum denylist_merged { MERGED_ADDED, MERGED_KNOWN, MERGED_EXPIRED, MERGED_LIFTED };

/*
 * Stores an imported denial, unless it has expired, the policy lifts it, or one with its id is at
 * least as strong. May modify `denial`.
 */
enum denylist_merged denylist_merge(struct denylist *list, Ovd__Denial *denial,
                                    const struct machine *machine);

/* Stores a denial in place of any with its id, without logging an event. Returns its tally. */
struct denial_tally *denylist_update(struct denylist *list, const Ovd__Denial *denial);

/* Removes a denial, if it is stored. `by` and `note` go into the event. */
void denylist_remove(struct denylist *list, const char *id, const char *by, const char *note);
void denylist_count_hit(struct denylist *list, const char *id);

/* Keeps a stored denial of a guard, but without its script. */
void denylist_drop_script(struct denylist *list, const char *id);

/*
 * Appends to `page` up to DENYLIST_PAGE_DENIALS denials in force, whose ids begin with `prefix` and
 * follow `after`. Their scripts are left out. The caller frees the page with denylist_free_page.
 */
void denylist_page(struct denylist *list, const char *prefix, const char *after,
                   Ovd__Denials *page);

/* The same, with the scripts of one user or of DENYLIST_ANY_USER. Large ones shorten the page. */
void denylist_page_with_scripts(struct denylist *list, const char *prefix, const char *after,
                                uid_t user, Ovd__Denials *page);

/* Appends a denial to the page, which then owns it. */
void denylist_append(Ovd__Denials *page, Ovd__Denial *denial);
void denylist_free_page(Ovd__Denials *page);
