/*
 * An in-memory index of the stored denials, so that no request has to scan the store. It counts
 * those in force, and lists the timed ones, the policy's bans, those of guards and the live ones. A
 * live denial is one for an override's failure on a client's own data, rather than in a trial.
 */
#pragma once

#include <sys/queue.h>

#include "daemon/denials/denial.h"
#include "daemon/denials/guard_index.h"

/* Beyond this many tallies, new overrides and reasons are counted under DENIAL_TALLY_REST. */
#define DENIAL_INDEX_MAX_TALLIES 8192
#define DENIAL_TALLY_REST "(other)"

/* Counts of the denials that share an override, a reason and a source. */
struct denial_tally {
    char override[OVERRIDE_NAME_BYTES], reason[32];
    bool from_policy;
    uint64_t in_force;
    uint64_t made; /* by this daemon, since it started */
};

/* The entry for a denial that is timed, live, or from the policy. Others are only counted. */
struct indexed_denial {
    char id[STORE_ID_BYTES];
    LIST_ENTRY(indexed_denial) timed_link, live_link, policy_link;
    size_t tally;
    int64_t expires, uptime_end;
    bool in_force, live, from_policy;
    char code_key[DIGEST_TEXT_BYTES]; /* see denial_index_code_key; empty with no code hash */
};

/* Zero-initialise it. */
struct denial_index {
    struct denial_tally *tallies;
    size_t tally_count, last_tally;
    void *by_id; /* a tsearch tree */
    LIST_HEAD(, indexed_denial) timed, live, from_policy;
    struct guard_index guards;
    /* No timed denial changes state while the date and the uptime stay within these bounds. */
    int64_t date_from, date_until, uptime_until;
};

/* Adds a packed denial. To keep start-up fast, it is unpacked only if it needs an entry. */
void denial_index_add_packed(struct denial_index *index, const uint8_t *packed, size_t size,
                             const struct clock_reading *now);

/* Adds a denial. Returns its tally, which is valid until the index is next changed. */
struct denial_tally *denial_index_add(struct denial_index *index, const Ovd__Denial *denial,
                                      const struct clock_reading *now);

/* Starts an override's tallies at 0, so that a monitor sees the first denial as an increase. */
void denial_index_expect(struct denial_index *index, const char *override);

/* Removes a denial that was added earlier. Does nothing for NULL. */
void denial_index_remove(struct denial_index *index, const Ovd__Denial *denial);

/*
 * Updates which timed denials are in force. One can come back into force if the date is set back.
 * Calls `changed` for each that changed, and returns whether any did.
 */
bool denial_index_follow_clock(struct denial_index *index, const struct clock_reading *now,
                               void (*changed)(void *context, const struct indexed_denial *denial),
                               void *context);

/*
 * Computes the key by which live denials are matched: a hash of the override's code, the device
 * model and the class of `shape`. A NULL shape stands for every shape.
 */
void denial_index_code_key(const char *code_hash, const char *model, const struct shape *shape,
                           char key[DIGEST_TEXT_BYTES]);

/* Reads the `override` field of a packed denial, without unpacking it. */
void denial_index_read_override(const uint8_t *packed, size_t size, char name[OVERRIDE_NAME_BYTES]);

/* Whether a denial of an override or a guard of this name is in force. */
bool denial_index_has_override(const struct denial_index *index, const char *override);
