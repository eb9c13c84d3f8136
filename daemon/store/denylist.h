/* What denials mean: which one covers a shape, when one is made, and when it ends. */
#pragma once

#include "daemon/failure.h"
#include "daemon/machine/machine.h"
#include "daemon/policy/policy.h"
#include "daemon/store/denial_id.h"
#include "daemon/store/generation.h"
#include "daemon/store/store.h"
#include "kernels/shape.h"

#define DENYLIST_TIMEOUT_LIFE_S 3600
#define DENYLIST_CLASSES_PER_VARIANT 3
#define DENYLIST_EVIDENCE_LIMIT_BYTES 4096
#define DENYLIST_NOTE_LIMIT_BYTES 1024
#define DENYLIST_PAGE_DENIALS 200

/* Times are seconds since 1970, and are passed in so that tests can move them. */
struct denylist {
    struct store *store;
    uint64_t serial;               /* changes whenever a denial comes or goes */
    struct generation *generation; /* bumped with the serial; may be NULL */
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
    bool live; /* it ran on a client's data */
};

/* What a decision needs of a denial. */
struct verdict {
    char id[DENIAL_ID_BYTES];
    char reason[32];
    char detail[FAILURE_DETAIL_BYTES];
    int64_t expires;
};

bool denylist_find_operator(struct denylist *list, const struct override *override,
                            const struct shape *shape, int64_t now, struct verdict *verdict);

/* Leaves out the denials that a policy may waive, as those are only records of what it did. */
bool denylist_find(struct denylist *list, const struct suspect *suspect, int64_t now,
                   struct verdict *verdict);

enum denylist_scope { DENY_CLASS, DENY_VARIANT };

/* The id that a denial would have. A class's proof has the same. */
void denylist_id(const struct suspect *suspect, enum denylist_scope scope,
                 char id[DENIAL_ID_BYTES]);

/* The same, for one that is written out. `shape` is its shape, or an operator's pattern. */
void denylist_id_of(const Ovd__Denial *denial, const struct shape *shape, char id[DENIAL_ID_BYTES]);

/* What a denial is for, if that keeps it from applying on this machine. Otherwise NULL. */
const char *denylist_why_foreign(const Ovd__Denial *denial, const struct machine *machine);

bool denylist_has(struct denylist *list, const char *id, const char *reason);

/* Records a failure that has a reason, and gives the denial for it. */
struct verdict denylist_blame(struct denylist *list, const struct suspect *suspect,
                              enum denylist_scope scope, const struct failure *failure,
                              int64_t now);

/* An operator's denial. One with the same pattern is extended, never shortened. 0: no end. */
struct verdict denylist_add(struct denylist *list, const struct override *override,
                            const struct shape *pattern, const char *note, int64_t now,
                            int64_t expires);

enum denylist_merged { MERGED_ADDED, MERGED_KNOWN, MERGED_EXPIRED };

/* Stores a denial from elsewhere, unless one with its id holds for as long. May edit it. */
enum denylist_merged denylist_merge(struct denylist *list, Ovd__Denial *denial,
                                    const struct machine *machine, int64_t now);

void denylist_remove(struct denylist *list, const char *id);
void denylist_count_hit(struct denylist *list, const char *id);

/* Appends a page of the denials in force. Free with denylist_free_page. */
void denylist_page(struct denylist *list, const char *prefix, const char *after, int64_t now,
                   Ovd__Denials *page);
void denylist_free_page(Ovd__Denials *page);
