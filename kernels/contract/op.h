/* An op's contract and references. Everything outside an op's folder works from this alone. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/contract/backend.h"
#include "ovd_override.h"

#define OP_MAX_ATTRS 16

/* In place of an attribute's value: none was given, or any will do. */
#define SHAPE_ANY (-1)

struct accuracy;
struct call;
struct offset_range;
struct op_data;
struct painter;

struct op_operand {
    const char *name;
    unsigned dtypes; /* a set of DTYPE_BIT */
    bool output;
    bool optional;
    unsigned coarsened_by;   /* for an output: the inputs, as bits, whose dtypes loosen its bound */
    int coarsest;            /* for an output: a looser dtype whose bound it always has, or 0 */
    const char *may_replace; /* for an output: the input that it may be written over, or NULL */
};

struct op_scalar {
    const char *name;
    double fallback;
};

/*
 * An attribute is a policy's match key and one of ovctl's KEY=VALUE keys. It may have a scalar's
 * name: the key then means the attribute, and the op sets the scalar from it.
 */
struct op_attr {
    const char *name;
    /* The default: a value, or an earlier attribute to copy. NULL leaves it to `example`. */
    const char *fallback;
    const char *help;
    const char *const *words; /* NULL-ended, and a value is an index into it; NULL for a number */
    bool alignment;           /* a number that is a power of two up to OVD_MAX_ALIGN */
    /* A flag for whether its scalar is not zero. A call's key may give the scalar itself. */
    bool nonzero;
    bool implied; /* left out of the ids of denials while it equals the attribute that it copies */
};

/* For `words`. The second is indexed by enum ovd_dtype, so OP_FLOAT_WORDS by dtype - OVD_F32. */
extern const char *const op_flag_words[], *const op_float_or_none_words[];
#define OP_FLOAT_WORDS (op_float_or_none_words + OVD_F32)

struct op_reference {
    /* Takes every valid problem. */
    void (*plan)(const struct ovd_problem *, const struct ovd_target *, struct ovd_plan *);
    ovd_host_kernel *host_kernel; /* runs each launch on the host back end */
    const char *cuda_image;       /* a fatbin with every kernel that the plan names */
    /*
     * Edits a plan so that it need write only parts[i] of each output i. A trial runs the reference
     * for each slice of a large output, so this is for slow ones. May be NULL.
     */
    void (*narrow)(const struct ovd_problem *, const struct offset_range *parts, struct ovd_plan *);
};

struct op {
    const char *name;
    /* A problem's operands and scalars, and a shape's values, are in the order of these. */
    const struct op_operand *operands;
    const struct op_scalar *scalars;
    const struct op_attr *attrs;
    int operand_count, scalar_count, attr_count;
    /* NULL-ended. Each is a set of keys with spaces between, for checking an override. */
    const char *const *sample_shapes[BACKEND_COUNT];

    /* Checks that dtypes, sizes and scalars agree. Each tensor by itself has passed call_check. */
    int (*check)(const struct ovd_problem *problem, struct error *err);
    /* Whether this output is read, or partly left as it was. May be NULL, for never. */
    bool (*updates)(const struct ovd_problem *problem, int output);
    void (*describe)(const struct ovd_problem *problem, int64_t *values);
    /* The attribute that counts tokens, which a shape class rounds up to a power of two. */
    int (*token_attr)(const int64_t *values);
    /* The dimensions of an operand, as bits, whose sizes multiply to that count. */
    unsigned (*token_dims)(const struct ovd_problem *problem, int operand);
    /*
     * How many tokens each index of that dimension stands for, where an operand has one for each
     * whole block of them. May be NULL, for always 1.
     */
    int64_t (*token_block)(const struct ovd_problem *problem, int operand);
    /* Sets the operands of a call that has these attribute values. */
    int (*example)(const int64_t *values, struct call *call, struct error *err);
    /*
     * Given the inputs, sets the outputs, contiguous. Attributes that choose among outputs, or say
     * how to read an input, are honoured unless they are SHAPE_ANY. Bad inputs are left for
     * `check`.
     */
    void (*add_outputs)(const int64_t *values, struct call *call);
    /* Fills the inputs, and the outputs that are updated, by the calls of random.h. */
    void (*generate)(const struct ovd_problem *problem, const struct painter *painter,
                     uint64_t seed);
    void (*verify)(const struct ovd_problem *problem, const struct op_data *data,
                   struct accuracy *result);

    struct op_reference reference[BACKEND_COUNT];
};

/* NULL-ended. The build makes it from the ops' folders. */
extern const struct op *const op_table[];

/* Ignores case. The error lists the ops that exist. */
int op_find(const char *name, const struct op **op, struct error *err);

/* The op's place in op_table. For NULL, that is the number of ops. */
size_t op_index(const struct op *op);

/* Each gives an index, or -1. Attributes ignore case. */
int op_operand_index(const struct op *op, const char *name);
int op_scalar_index(const struct op *op, const char *name);
int op_attr_index(const struct op *op, const char *name);

/* Whether a call's shape gives the value of scalar `index`, so that it needs no key of its own. */
bool op_shape_fixes_scalar(const struct op *op, int index);

/* The earlier attribute whose value attribute `index` takes by default, or -1. */
int op_attr_source(const struct op *op, int index);

/*
 * Whether operand `index` of a checked problem is an output whose old contents matter: the op
 * updates it, or it is written in place.
 */
bool op_updates(const struct op *op, const struct ovd_problem *problem, int index);
