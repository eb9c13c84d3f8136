/* The runs of an exam on its memory: filling it, placing the tensors in it, and launching. */
#pragma once

#include "daemon/roles/checked_run/arena.h"

struct rig {
    const struct execution *execution;
    const struct check_order *order;
    const struct instruments *kit;
    Ovd__ChildVerdict *verdict;
    struct error *err;

    struct arena arena;
    struct plan_memory memory, twins;            /* the override's and the reference's */
    struct offset_range parts[OVD_MAX_OPERANDS]; /* of each output: what a run is checked on */

    const struct plan_memory *source;
    unsigned round;
    struct digests seal; /* of the inputs and the workspace, as they were filled */
};

/* `source` is the data to copy, or NULL to generate it. */
int rig_open(struct rig *rig, const struct execution *execution, const struct plan_memory *source,
             Ovd__ChildVerdict *verdict, struct error *err);

/* Takes the exam's result and returns it, unless the instruments failed and voided it. */
int rig_close(struct rig *rig, int rc);

bool rig_is_output(const struct rig *rig, int field);

/* Of the outputs' fields, or else of the inputs' and the workspace's. */
void rig_digest(const struct rig *rig, bool outputs, struct digests *digests);

/* Fills the inputs and sets the seal. Rounds differ in their data, poison and addresses. */
void rig_fill(struct rig *rig, unsigned round);

/*
 * After rig_fill: has the next runs write this slice to the outputs' fields. An output that is
 * whole in each slice is checked only if `with_whole`.
 */
void rig_select(struct rig *rig, int64_t slice, bool with_whole);

/* Gives a field's poison to all of it. For the workspace's, to what lies between the guards. */
void rig_poison(const struct rig *rig, int field);

/* Copies an output's elements, and not its gaps: at least those that now lie in its field. */
void rig_copy(const struct rig *rig, int operand, void *to, const void *from);

/* Poisons the outputs, and the workspace with `litter`. Then, or some time after, launch. */
void rig_reset(const struct rig *rig, int litter);
int rig_launch(const struct rig *rig, enum phase phase, double *us);

/* Into the twins. Unless it is `timed`, it may leave out what is not being checked. */
int rig_run_reference(const struct rig *rig, bool timed, double *us);

/* Blames the override. Returns a code. */
int rig_find(const struct rig *rig, enum finding finding, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
