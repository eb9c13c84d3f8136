/*
 * What is kept in memory of the denials, so that no question needs a pass over the store: how many
 * are in force, when the timed ones end, and which code the live ones are about.
 */
#pragma once

#include <sys/queue.h>

#include "daemon/denials/denial.h"

/* Past this many, further overrides and reasons are counted together under DENIAL_TALLY_REST. */
#define DENIAL_INDEX_MAX_TALLIES 8192
#define DENIAL_TALLY_REST "(other)"

struct denial_tally {
    char override[OVERRIDE_NAME_BYTES], reason[32];
    bool from_policy;
    uint64_t in_force;
    uint64_t made; /* here, since the daemon started */
};

/* A denial that is timed, live, or from the policy. */
struct indexed_denial {
    char id[DENIAL_ID_BYTES];
    LIST_ENTRY(indexed_denial) timed_link, live_link, policy_link;
    size_t tally;
    int64_t expires, uptime_end;
    bool in_force, live, from_policy;
    char code_key[DIGEST_TEXT_BYTES]; /* empty unless it has a `code_hash` */
};

/* It starts as zeros. */
struct denial_index {
    struct denial_tally *tallies;
    size_t tally_count, last_tally;
    void *by_id; /* a tsearch tree */
    LIST_HEAD(, indexed_denial) timed, live, from_policy;
    /* No timed denial starts or ends while the date and the uptime stay within these. */
    int64_t date_from, date_until, uptime_until;
};

/* For a denial as the store packs it. Few need unpacking, which keeps a start quick. */
void denial_index_add_packed(struct denial_index *index, const uint8_t *packed, size_t size,
                             const struct moment *now);

/* Gives its tally, which lasts until the next call. */
struct denial_tally *denial_index_add(struct denial_index *index, const Ovd__Denial *denial,
                                      const struct moment *now);

/* Starts an override's tallies at 0, so that a monitor sees the first denial as an increase. */
void denial_index_expect(struct denial_index *index, const char *override);

/* Of one that has been added. Accepts NULL. */
void denial_index_remove(struct denial_index *index, const Ovd__Denial *denial);
void denial_index_clear(struct denial_index *index);

/* Whether any denial has ended, or come back as the date was set back. `changed` hears of each. */
bool denial_index_follow_clock(struct denial_index *index, const struct moment *now,
                               void (*changed)(void *context, const struct indexed_denial *denial),
                               void *context);

/* Of some code on a model of device, and a class, or with NULL every shape. */
void denial_index_code_key(const char *code_hash, const char *model, const struct shape *shape,
                           char key[DIGEST_TEXT_BYTES]);

/* The `override` of a packed denial, without unpacking it. */
void denial_index_read_override(const uint8_t *packed, size_t size, char name[OVERRIDE_NAME_BYTES]);
