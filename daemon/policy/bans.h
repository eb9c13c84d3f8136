/* A policy's `deny` list, which bans overrides, and its `lift` list, which removes denials. */
#pragma once

#include "daemon/policy/matcher.h"
#include "daemon/registry/registry.h"

/* An entry of either list. */
struct ban {
    size_t line, column;
    char override[OVERRIDE_NAME_BYTES];
    const struct op *op; /* the override's, or the guard; NULL for an override that is missing */
    struct matcher matcher;
    char *note;
    int64_t expires; /* only under `deny`; 0 for never */
    /*
     * Only under `lift`: it removes denials made before `before`, and only those with `reason`
     * unless that is NULL.
     */
    int64_t before;
    const char *reason;
};

struct ban_list {
    struct ban *entries;
    size_t count;
};

/*
 * These read the top-level keys `deny` and `lift`, which may be absent. The caller clears the list
 * with bans_clear, even after a failure.
 */
int bans_read_deny(const struct document *doc, const struct field *field,
                   const struct registry *registry, struct ban_list *list);
int bans_read_lift(const struct document *doc, const struct field *field,
                   const struct registry *registry, struct ban_list *list);
void bans_clear(struct ban_list *list);

/*
 * The shapes that the entry covers. If its override is not installed, the op is unknown, and this
 * returns the filter of the first op that the entry can match.
 */
const struct op_filter *bans_pattern(const struct ban *ban);

/*
 * Whether a name that no installed override has was probably meant for an override, and not for a
 * guard: it resembles one's name or an op's, or it ends as in "mine.cuda".
 */
bool bans_resembles_override(const struct registry *registry, const char *name);
