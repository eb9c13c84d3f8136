/* The `match` of a rule, ban or lift: parsing it, and testing whether a call meets it. */
#pragma once

#include "daemon/policy/origin.h"
#include "daemon/policy/values.h"
#include "kernels/contract/shape.h"

#define MATCHER_MAX_OPS 256

/*
 * The values accepted for each attribute of one op. Each op numbers its attributes differently, so
 * a matcher has a filter for each op that it can match. One for guard_op_any serves every guard.
 */
struct op_filter {
    const struct op *op;
    struct value_set attrs[OP_MAX_ATTRS];
    bool may_be_typo; /* the op is a guard only because no other op has its name */
};

struct matcher {
    struct op_filter *filters;
    size_t filter_count;
    struct value_set backends;
    struct value_set archs;
    struct value_set users, devices; /* the numbers of names_user and names_device */
    char *conditions;   /* those four sets as written, such as "arch=sm_90 user=ann"; or NULL */
    char *unknown_user; /* the first user name that this machine lacks, or NULL */
};

/*
 * An origin, converted to the numbers that a matcher's sets hold. A policy may name a device by
 * number, name or model, so `device` has all three.
 */
struct origin_values {
    int64_t backend, arch, user, device[3];
};

/*
 * Parses `match`. If that key is absent, the matcher accepts every call. The caller clears the
 * matcher, even after a failure.
 */
int matcher_read(const struct document *doc, const struct field *match, struct matcher *matcher);
void matcher_clear(struct matcher *matcher);
void matcher_clear_filter(struct op_filter *filter);

/* The guard of this name if the matcher's `op` lists it, and otherwise NULL. */
const struct op *matcher_named_guard(const struct matcher *matcher, const char *name);

/* Makes a matcher that accepts every guard accept only this one. */
void matcher_narrow_guards(struct matcher *matcher, const struct op *guard, bool may_be_typo);

/* The number that stands for an architecture, or -1 if the name is unknown. */
int64_t matcher_arch(const char *name);
enum backend matcher_backend_of_arch(int64_t arch);

/* The matcher's filter for `op`, or NULL if it accepts no call of that op. */
const struct op_filter *matcher_filter(const struct matcher *matcher, const struct op *op);

/* These two say whether the matcher can accept any call of that op, or on that back end. */
bool matcher_accepts_op(const struct matcher *matcher, const struct op *op);
bool matcher_accepts_backend(const struct matcher *matcher, enum backend backend);
bool matcher_filter_accepts(const struct op_filter *filter, const struct shape *shape);

struct origin_values matcher_number_origin(const struct origin *origin);
bool matcher_accepts_origin(const struct matcher *matcher, const struct origin_values *origin);
bool matcher_accepts(const struct matcher *matcher, const struct shape *shape,
                     const struct origin_values *origin);
