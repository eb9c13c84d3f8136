/*
 * struct op: an op's operands, attributes, checks and reference kernels. Code outside an op's
 * folder knows the op only through this.
 */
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
struct filler;

struct op_operand {
    const char *name;
    unsigned dtypes; /* a set of DTYPE_BIT */
    bool output;
    bool optional;
    /* For an output: the name of the input that it may overwrite in place, or NULL. */
    const char *may_replace;
};

struct op_scalar {
    const char *name;
    /* The value when a call gives none. */
    double fallback;
    /* Values that a trial tries too, wherever they leave the call in its class. */
    double others[3];
    int other_count;
};

/*
 * An attribute is one property of a call's shape, such as m or dtype. Policies match on it, and
 * ovctl takes it as KEY=VALUE. If it has a scalar's name, the key means the attribute, and the op
 * sets the scalar from it.
 */
struct op_attr {
    const char *name;
    /* The default: a value, or an earlier attribute's name to copy. If NULL, `example` decides. */
    const char *fallback;
    const char *help;
    /* Its possible values, NULL-ended. A value is an index into this. NULL for a number. */
    const char *const *words;
    bool alignment; /* a number that is a power of two up to OVD_MAX_ALIGN */
    /* It says whether the scalar of its name is nonzero. A key may give the scalar's value. */
    bool nonzero;
    /* It is left out of denials' ids while it equals the attribute that it copies by default. */
    bool implied;
};

/*
 * Lists for op_attr.words. The second is indexed by enum ovd_dtype, and OP_FLOAT_WORDS by dtype -
 * OVD_F32.
 */
extern const char *const op_flag_words[], *const op_float_or_none_words[];
#define OP_FLOAT_WORDS (op_float_or_none_words + OVD_F32)

/*
 * How far a typical correct kernel's output lies from the reference's, before either is rounded to
 * its dtype. Anything further is checked against fp64, which is slow. So figures that are too small
 * only cost time, and figures that are too large let errors through.
 */
struct op_noise {
    double relative;    /* a share of the element itself */
    double of_peak;     /* a share of the largest element nearby, for sums that cancel */
    double exact_share; /* the share of elements that are exact, and so round the same way */
    int rounded_to;     /* a dtype that values are rounded to on the way, or 0 */
};

/* The types of `plan`, `narrow` and `verify` below, with which an op's header declares them. */
typedef void op_plan(const struct ovd_problem *, const struct ovd_target *, struct ovd_plan *);
typedef void op_narrow(const struct ovd_problem *, const struct offset_range *parts,
                       struct ovd_plan *);
typedef void op_verify(const struct ovd_problem *, const struct op_data *, struct accuracy *result);

/* The plain kernel that answers when no override may, and that overrides are compared with. */
struct op_reference {
    /* Must accept every valid problem. */
    op_plan *plan;
    ovd_host_kernel *host_kernel; /* runs each launch on the host back end */
    const char *cuda_image;       /* a fatbin with every kernel that the plan names */
    /*
     * Edits a plan so that it may skip all but parts[i] of each output i. A trial runs the
     * reference once for each slice of a large output, so a slow reference needs this. May be NULL.
     */
    op_narrow *narrow;
};

struct op {
    const char *name;
    /* A problem's operands and scalars, and a shape's values, are in the order of these. */
    const struct op_operand *operands;
    const struct op_scalar *scalars;
    const struct op_attr *attrs;
    int operand_count, scalar_count, attr_count;
    /* The shapes that `ovctl override check` tries by default, as "KEY=VALUE ...". NULL-ended. */
    const char *const *sample_shapes[BACKEND_COUNT];

    /* Checks that dtypes, sizes and scalars agree. call_check has checked each tensor by itself. */
    int (*check)(const struct ovd_problem *problem, struct error *err);
    /* Whether the op reads this output, or leaves part of it unchanged. NULL means never. */
    bool (*updates)(const struct ovd_problem *problem, int output);
    /* Sets the value of each attribute for a checked problem. */
    void (*describe)(const struct ovd_problem *problem, int64_t *values);
    /* The attribute that counts tokens, which a shape class rounds up to a power of two. */
    int (*token_attr)(const int64_t *values);
    /* A mask of the operand's dimensions whose sizes multiply to the token count. */
    unsigned (*token_dims)(const struct ovd_problem *problem, int operand);
    /*
     * How many tokens one index of that dimension covers, for an operand with one entry for each
     * whole block of tokens, such as block scales. NULL means always 1.
     */
    int64_t (*token_block)(const struct ovd_problem *problem, int operand);
    /* Sets the operands of a call that has these attribute values. */
    int (*example)(const int64_t *values, struct call *call, struct error *err);
    /*
     * Adds contiguous outputs to a call that has its inputs. It honours attributes that choose
     * among outputs, or say how to read an input, unless they are SHAPE_ANY. Bad inputs are left
     * for `check`.
     */
    void (*add_outputs)(const int64_t *values, struct call *call);
    /* Fills the inputs and the updated outputs. They may be on a GPU, so it uses only random.h. */
    void (*generate)(const struct ovd_problem *problem, const struct filler *filler, uint64_t seed);
    /*
     * How many rounds cover every kind of data that `generate` makes, the most telling first. Any
     * later round is valid too, and repeats a kind with other values.
     */
    unsigned (*round_count)(const struct ovd_problem *problem);
    /* The most multiply-adds that a call takes. NULL for an op whose speed is that of memory. */
    double (*multiply_adds)(const struct ovd_problem *problem);
    /* Compares the outputs with values computed in fp64, through accuracy.h. */
    op_verify *verify;
    /* For data of that round. Live data count as round 0. NULL means f32's tolerance. */
    struct op_noise (*noise)(const struct ovd_problem *problem, int output, unsigned round);

    struct op_reference reference[BACKEND_COUNT];
};

/* The native ops, NULL-ended. The build generates this table from the folders in kernels/ops. */
extern const struct op *const op_table[];

/* Finds a native op, ignoring case. The error lists the ops that exist. */
int op_find(const char *name, const struct op **op, struct error *err);

/* The index in op_table of an op that is no guard. For NULL, that is the number of ops. */
size_t op_index(const struct op *op);

/* Each returns an index, or -1. The names of scalars and attributes ignore case. */
int op_operand_index(const struct op *op, const char *name);
int op_scalar_index(const struct op *op, const char *name);
int op_attr_index(const struct op *op, const char *name);

/* Whether a call's shape gives the value of scalar `index`, so that it needs no key of its own. */
bool op_shape_fixes_scalar(const struct op *op, int index);

/* The earlier attribute that attribute `index` copies by default, or -1. */
int op_attr_source(const struct op *op, int index);

/*
 * Whether operand `index` of a checked problem is an output whose old contents matter: the op
 * updates it, or it is written in place.
 */
bool op_updates(const struct op *op, const struct ovd_problem *problem, int index);
