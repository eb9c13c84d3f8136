/* A rule's `match`: the calls that it applies to. */
#pragma once

#include "daemon/policy/origin.h"
#include "daemon/policy/values.h"
#include "kernels/contract/shape.h"

/* Attributes are numbered by op, so each op that a rule can match has its own filter. */
struct op_filter {
    const struct op *op;
    struct value_set attrs[OP_MAX_ATTRS];
};

struct matcher {
    struct op_filter *filters;
    size_t filter_count;
    struct value_set backends;
    struct value_set archs;
    struct value_set users, devices; /* as names.h numbers them */
    char *conditions;   /* those four as they were written, as in "arch=sm_90 user=ann"; or NULL */
    char *unknown_user; /* the first that this machine lacks, or NULL */
};

/* An origin as the numbers that a matcher's sets hold. */
struct origin_values {
    int64_t backend, arch, user, device[3];
};

/* With no `match`, it takes every call. The matcher needs clearing even if this fails. */
int matcher_read(const struct document *doc, const struct field *match, struct matcher *matcher);
void matcher_clear(struct matcher *matcher);
void matcher_clear_filter(struct op_filter *filter);

/* The number that stands for an architecture, or -1 if the name is unknown. */
int64_t matcher_arch(const char *name);
enum backend matcher_backend_of_arch(int64_t arch);

/* NULL if it takes no call of that op. */
const struct op_filter *matcher_filter(const struct matcher *matcher, const struct op *op);

bool matcher_takes_op(const struct matcher *matcher, const struct op *op);
bool matcher_takes_backend(const struct matcher *matcher, enum backend backend);
bool matcher_filter_takes(const struct op_filter *filter, const struct shape *shape);

struct origin_values matcher_number_origin(const struct origin *origin);
bool matcher_takes_origin(const struct matcher *matcher, const struct origin_values *origin);
bool matcher_takes(const struct matcher *matcher, const struct shape *shape,
                   const struct origin_values *origin);
