/* Builds a worst case for a daemon: a very large policy, and a very large store of denials. */
#pragma once

#include "tests/bench/subject.h"

#define LARGE_STATE_RULES 10000
#define LARGE_STATE_DENIALS 1000000
#define LARGE_STATE_BANS 1000 /* of the denials, how many are bans of the override that serves */

/* Rules for rms_norm that no call with rows under 1,000 matches. The caller frees them. */
char *large_state_rules(void);

/* Adds the bans to a running daemon. They cover only shapes that the benchmark does not call. */
void large_state_add_bans(const struct subject *subject, const char *override);

/* Writes the rest of the denials straight into the state folder of a stopped daemon. */
void large_state_add_denials(const struct subject *subject, const char *override);

/* Drops the denials from the page cache, as after a boot. Returns the size of their file. */
uint64_t large_state_drop_cache(const struct subject *subject);
