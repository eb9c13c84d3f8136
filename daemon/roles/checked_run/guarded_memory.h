/*
 * The guarded memory of one checked run: fills it with data and poison, places the tensors in it,
 * and launches the override or the reference on it. arena.h describes the buffers.
 */
#pragma once

#include "daemon/roles/checked_run/arena.h"

struct guarded_memory {
    const struct execution *execution;
    const struct check_request *request;
    const struct primitives *device;
    Ovd__ChildVerdict *verdict;
    struct error *err;

    struct arena arena;
    struct plan_memory actual, expected; /* the addresses for the override, and for the reference */
    struct offset_range parts[OVD_MAX_OPERANDS]; /* by output: the elements that are checked */

    /* The operands of the client's call in an audit. NULL in a trial. */
    const struct plan_memory *source;
    unsigned round;
    struct digests input_digests; /* of the inputs and the workspace, just after filling */
};

/* The caller owns `memory`. `source` is the data to copy, or NULL to generate it. */
int guarded_open(struct guarded_memory *guarded, const struct execution *execution,
                 struct arena_memory *memory, const struct plan_memory *source,
                 Ovd__ChildVerdict *verdict, struct error *err);

/* Returns `rc`, the run's result, unless a failure of the device has voided that. */
int guarded_finish(const struct guarded_memory *guarded, int rc);

bool guarded_is_output(const struct guarded_memory *guarded, int buffer);

/* Digests the outputs' buffers, or if `outputs` is false, those of the inputs and the workspace. */
void guarded_digest(const struct guarded_memory *guarded, bool outputs, struct digests *digests);

/* Fills the inputs and records their digests. Rounds differ in data, poison and alignment. */
void guarded_fill(struct guarded_memory *guarded, unsigned round);

/*
 * Call this after guarded_fill. It chooses the slice that the next runs write to the
 * outputs' buffers. Outputs that are not sliced are checked only if `with_whole`.
 */
void guarded_select(struct guarded_memory *guarded, int64_t slice, bool with_whole);

/*
 * Fills a buffer with poison: a known pattern, which shows what a kernel did and did not write. In
 * the workspace's buffer, it leaves the guards alone.
 */
void guarded_poison(const struct guarded_memory *guarded, int buffer);

/* Copies an output's elements, but not its gaps. It may skip elements outside the slice being
 * checked. */
void guarded_copy(const struct guarded_memory *guarded, int operand, void *to, const void *from);

/*
 * Prepares for a launch: poisons the outputs, puts back the starting values of updated ones, and
 * fills the workspace with `workspace_byte`.
 */
void guarded_reset(const struct guarded_memory *guarded, int workspace_byte);
/* Runs the override, and waits for it. `execution` is the run's own, or an altered copy. */
int guarded_launch(const struct guarded_memory *guarded, struct execution execution, double *us);

/* Runs the reference into `expected`. Unless `timed`, it may skip what is not being checked. */
int guarded_run_reference(const struct guarded_memory *guarded, bool timed, double *us);

/* Records a finding against the override, and returns an error code. */
int guarded_report(const struct guarded_memory *guarded, enum finding finding, const char *format,
                   ...) __attribute__((format(printf, 3, 4)));
