/* A call: one request for an op, with its tensors and scalars, and the checks of every op. */
#pragma once

#include "kernels/contract/op.h"

/* Where a tensor lies. `buffer` is an id that the caller chooses. Equal ids share memory. */
struct place {
    uint64_t buffer;
    uint64_t offset; /* bytes */
};

struct call {
    const struct op *op;
    struct ovd_problem problem;
    struct place places[OVD_MAX_OPERANDS];
};

/* Starts a call with no tensors and default scalars. Operand i is at the start of buffer i. */
void call_init(struct call *call, const struct op *op);

/*
 * Rebuilds a call from a checked problem. Operand i is in buffer i, with the alignment that the
 * problem gives it. An output that is written in place is in its input's buffer.
 */
void call_from_problem(struct call *call, const struct op *op, const struct ovd_problem *problem);

/* Both refuse a name that the op does not have. A tensor may be set once. */
int call_set_tensor(struct call *call, const char *name, int dtype, const struct ovd_layout *layout,
                    struct place place, struct error *err);
int call_set_scalar(struct call *call, const char *name, double value, struct error *err);

/* For a call that has no buffers: gives tensor `name` the address of tensor `other`. */
int call_set_same_as(struct call *call, const char *name, const char *other, struct error *err);

/*
 * Checks layouts, alignment and the op's contract, and that no output overlaps anything but the one
 * input that it may replace. Then it sets each operand's `align` and `in_place`. A call must pass
 * this before it is described, planned or run.
 */
int call_check(struct call *call, struct error *err);

/* The index of the output that is written in place over input `index`, or -1. */
int call_replaced_by(const struct ovd_problem *problem, int index);

/* `addresses` is indexed by operand. Points each input that is written in place at its output. */
void call_share_addresses(const struct ovd_problem *problem, void **addresses);

/* The bytes from an operand's first element to the end of its last. 0 if absent or empty. */
uint64_t call_operand_bytes(const struct ovd_operand *operand);

/* The sum of that over all operands. */
uint64_t call_total_bytes(const struct ovd_problem *problem);

/* Checks that operand `index` lies inside a buffer of this size. */
int call_check_reach(const struct call *call, int index, uint64_t buffer_bytes, struct error *err);

/* For an op's `check`: ERR_INVALID, with a message that shows both tensors. */
int call_mismatch(const struct ovd_operand *operand, const struct ovd_operand *other,
                  const char *expected, struct error *err);

/* For an op's `add_outputs`: places an output over the input that it may replace. */
void call_put_in_place(struct call *call, int output);

/*
 * For an op's `example`: places an operand so that it is aligned to `align` bytes and no more.
 * `key` names the attribute in an error.
 */
int call_misalign(struct call *call, int index, const char *key, int64_t align, struct error *err);
