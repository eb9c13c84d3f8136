/* The bans of the policy in force, as denials that can be listed. They are never stored. */
#pragma once

#include "daemon/store/denial_index.h"

/* It starts as zeros. */
struct policy_bans {
    Ovd__Denial **by_entry; /* as in the policy's `deny` list */
    Ovd__Denial **by_id;
    size_t count;
};

/*
 * Takes another policy's, and updates the index. A ban that stays keeps its id, its hits and its
 * time. Unless this is the `first` policy, those that come and go are events.
 */
void policy_bans_replace(struct policy_bans *bans, const struct policy *policy, bool first,
                         struct denial_index *index, const struct moment *now);
void policy_bans_clear(struct policy_bans *bans);

/* Both give NULL if there is none. The second gives the first whose id is after `after`. */
Ovd__Denial *policy_bans_get(const struct policy_bans *bans, const char *id);
Ovd__Denial *policy_bans_next(const struct policy_bans *bans, const char *prefix,
                              const char *after);
