/* A policy's `deny` list, which bans overrides, and its `lift` list, which removes denials. */
#pragma once

#include "daemon/policy/matcher.h"
#include "daemon/registry/registry.h"

/* An entry of either list. */
struct ban {
    size_t line, column;
    char override[OVERRIDE_NAME_BYTES];
    const struct op *op; /* the override's; NULL if it is not installed */
    struct matcher matcher;
    char *note;
    int64_t expires; /* under `deny`: 0 for never */
    /* Under `lift`: for denials made before this, and with this reason unless it is NULL. */
    int64_t before;
    const char *reason;
};

struct ban_list {
    struct ban *entries;
    size_t count;
};

/* Each takes a top-level key, which may be absent. The list needs clearing even if this fails. */
int bans_read_deny(const struct document *doc, const struct field *field,
                   const struct registry *registry, struct ban_list *list);
int bans_read_lift(const struct document *doc, const struct field *field,
                   const struct registry *registry, struct ban_list *list);
void bans_clear(struct ban_list *list);

/* The shapes that it is about. With no op to go by, those of the first op that it can match. */
const struct op_filter *bans_pattern(const struct ban *ban);
