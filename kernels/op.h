/* An op's contract and references. Everything outside an op's folder works from this alone. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/backend.h"
#include "ovd_override.h"

#define OP_MAX_ATTRS 12

struct accuracy;
struct call;

struct op_operand {
    const char *name;
    bool output;
    bool optional;
};

struct op_scalar {
    const char *name;
    double fallback;
};

/* An attribute is a policy's match key and one of ovctl's KEY=VALUE keys. */
struct op_attr {
    const char *name;
    const char *fallback; /* the default: a value, or an earlier attribute whose value it takes */
    const char *help;
    const char *const *words; /* NULL-ended, and a value is an index into it; NULL for a number */
    bool tokens;              /* a shape class rounds it up to a power of two */
    bool alignment;           /* a number that is a power of two up to OVD_MAX_ALIGN */
};

struct op_reference {
    /* Takes every valid problem. */
    void (*plan)(const struct ovd_problem *, const struct ovd_target *, struct ovd_plan *);
    ovd_host_kernel *host_kernel; /* runs each launch on the host back end */
    const char *cuda_image;       /* a fatbin with every kernel that the plan names */
};

struct op {
    const char *name;
    /* A problem's operands and scalars, and a shape's values, are in the order of these. */
    const struct op_operand *operands;
    const struct op_scalar *scalars;
    const struct op_attr *attrs;
    int operand_count, scalar_count, attr_count;
    /* NULL-ended. Each is a set of keys with spaces between, for checking an override. */
    const char *const *sample_shapes;

    /* Checks that dtypes and sizes agree. Required operands are present, and layouts valid. */
    int (*check)(const struct ovd_problem *problem, struct error *err);
    void (*describe)(const struct ovd_problem *problem, int64_t *values);
    /* Sets the operands of a call that has these attribute values. */
    int (*example)(const int64_t *values, struct call *call, struct error *err);
    /* Given the inputs, sets every output, contiguous. Bad inputs are left for `check`. */
    void (*add_outputs)(struct call *call);
    /* In these two, data[i] is the address of operand i in this process. */
    void (*generate)(const struct ovd_problem *problem, void *const *data, uint64_t seed);
    void (*verify)(const struct ovd_problem *problem, void *const *data, struct accuracy *result);

    struct op_reference reference[BACKEND_COUNT];
};

/* NULL-ended. */
extern const struct op *const op_table[];

/* Ignores case. The error lists the ops that exist. */
int op_find(const char *name, const struct op **op, struct error *err);

/* Each gives an index, or -1. Attributes ignore case. */
int op_operand_index(const struct op *op, const char *name);
int op_scalar_index(const struct op *op, const char *name);
int op_attr_index(const struct op *op, const char *name);
