/* The stored denials: which covers a call, and how they come and go. */
#pragma once

#include "daemon/common/failure.h"
#include "daemon/denials/denial_index.h"
#include "daemon/denials/generation.h"
#include "daemon/store/store.h"

#define DENYLIST_EVIDENCE_LIMIT_BYTES 4096
#define DENYLIST_NOTE_LIMIT_BYTES 1024
#define DENYLIST_PAGE_DENIALS 200

/* To be listed, it needs only `store` and `now`. For all else, see denylist_open. */
struct denylist {
    struct store *store;
    /* Every answer is as of this moment, so that what is listed is what binds. */
    struct moment now;
    uint64_t serial;                  /* changes whenever a denial comes or goes */
    struct generation *generation;    /* bumped with the serial; may be NULL */
    const struct policy *policy;      /* NULL until policy_bans_follow */
    char (*ban_ids)[DENIAL_ID_BYTES]; /* one for each entry of the policy's `deny` list */
    struct denial_index index;
};

/* A piece of an override's compiled code, on a device and a shape. */
struct suspect {
    const struct override *override;
    const char *variant; /* the code's hash */
    bool planner;        /* to deny all of this code is then to deny the override */
    const struct machine *machine;
    const struct device *device;
    const struct shape *shape;
    /* For seeing a failure again. Both may be NULL. */
    const struct ovd_problem *problem;
    const struct policy_settings *settings;
    const char *live_plan; /* the hash of its plan if it ran on a client's data, and else NULL */
};

/* What a decision needs of a denial. */
struct verdict {
    char id[DENIAL_ID_BYTES];
    char reason[32];
    char detail[FAILURE_DETAIL_BYTES];
    int64_t expires;
};

/* Indexes a store that has just been opened. Closing leaves the store open. */
void denylist_open(struct denylist *list, struct moment now);
void denylist_close(struct denylist *list);

/* Voids every decision and lease that went by the denials as they were. */
void denylist_note_change(struct denylist *list);

/* Ends the denials that have run out, and restores those that a step of the date had ended. */
void denylist_follow_clock(struct denylist *list, struct moment now);

/* An operator's denial. With no `origin`, the policy's are left out. */
bool denylist_find_ban(struct denylist *list, const struct override *override,
                       const struct shape *shape, const struct origin *origin,
                       struct verdict *brief);

/* Leaves out the denials that a policy may waive, as those are only records of what it did. */
bool denylist_find(struct denylist *list, const struct suspect *target, struct verdict *brief);

/*
 * A new variant has a new trial, which would not find a failure on live data again. So such a
 * denial also covers other variants of the same code, where `is_of_plan` agrees. With NULL, it
 * covers all.
 */
typedef bool denylist_plan_test(void *context, const Ovd__Denial *denial);
bool denylist_find_by_code(struct denylist *list, const struct suspect *target,
                           denylist_plan_test *is_of_plan, void *context, struct verdict *brief);

enum denylist_scope { DENY_CLASS, DENY_VARIANT };

/* The id that a denial would have. A class's proof has the same. */
void denylist_id(const struct suspect *target, enum denylist_scope scope, char id[DENIAL_ID_BYTES]);

bool denylist_has(struct denylist *list, const char *id, const char *reason);

/* The stored denial of this very variant, expired or not. The caller frees it. May be NULL. */
Ovd__Denial *denylist_get(struct denylist *list, const struct suspect *target,
                          enum denylist_scope scope);

/* Steps through the stored denials in force, from NULL to NULL. Frees `previous`. */
Ovd__Denial *denylist_next_in_force(struct denylist *list, const char *prefix,
                                    Ovd__Denial *previous);

/* Stores a denial that is made here and now, and tells of it. */
struct verdict denylist_put_new(struct denylist *list, Ovd__Denial denial);

/*
 * Completes a ban from denial_new_ban, as it would be listed. One with the same pattern is
 * extended, never shortened: false if that one lasts longer. A duration of 0 has no end.
 */
bool denylist_prepare_ban(struct denylist *list, Ovd__Denial *ban, int64_t duration_s);

/* The same, and stores it. */
bool denylist_add_ban(struct denylist *list, Ovd__Denial *ban, int64_t duration_s);

enum denylist_merged { MERGED_ADDED, MERGED_KNOWN, MERGED_EXPIRED, MERGED_LIFTED };

/* Stores a denial from elsewhere, unless one with its id holds for as long. May edit it. */
enum denylist_merged denylist_merge(struct denylist *list, Ovd__Denial *denial,
                                    const struct machine *machine);

/* Replaces a stored denial with an edited copy, and tells nobody. */
void denylist_update(struct denylist *list, const Ovd__Denial *denial);

/* Of a stored denial. `by` and `note` are for the event. */
void denylist_remove(struct denylist *list, const char *id, const char *by, const char *note);
void denylist_count_hit(struct denylist *list, const char *id);

/* Appends a page of the denials in force. Free with denylist_free_page. */
void denylist_page(struct denylist *list, const char *prefix, const char *after,
                   Ovd__Denials *page);

/* Takes the denial. */
void denylist_append(Ovd__Denials *page, Ovd__Denial *denial);
void denylist_free_page(Ovd__Denials *page);
