/*
 * The memory of an exam, and the runs on it. Every tensor and the workspace lie in a field: a
 * region that has a guard at each end. Each output has a twin field, for the reference to fill.
 */
#pragma once

#include "daemon/exam/exam.h"
#include "daemon/exam/instruments.h"

/* Fields 0 and up are the operands'. */
enum { RIG_WORKSPACE = OVD_MAX_OPERANDS, RIG_TWINS };

struct rig {
    const struct execution *execution;
    const struct exam_order *order;
    const struct instruments *kit;
    Ovd__ChildVerdict *verdict;
    struct error *err;

    struct region arena, pasture;
    struct regions fields;
    struct plan_memory memory, twins; /* the override's and the reference's */
    void *before[OVD_MAX_OPERANDS];   /* what an output that is updated starts as */
    uint8_t *flags[OVD_MAX_OPERANDS]; /* for each row of an output */
    uint64_t operand_bytes;

    const struct plan_memory *source; /* the data to copy; NULL to generate it */
    unsigned round;
    struct digests seal; /* of the inputs and the workspace, as they were filled */
};

int rig_open(struct rig *rig, const struct execution *execution, Ovd__ChildVerdict *verdict,
             struct error *err);

/* Takes the exam's result and returns it, unless the instruments failed and voided it. */
int rig_close(struct rig *rig, int rc);

bool rig_is_output(const struct rig *rig, int field);

/* Of the outputs' fields, or else of the inputs' and the workspace's. */
void rig_digest(const struct rig *rig, bool outputs, struct digests *digests);

/* Fills the inputs and sets the seal. Rounds differ in their data, poison and addresses. */
void rig_fill(struct rig *rig, unsigned round);

/* Gives a field's poison to all of it. For the workspace's, to what lies between the guards. */
void rig_poison(const struct rig *rig, int field);

/* Copies an output's elements, and not its gaps. */
void rig_copy(const struct rig *rig, int operand, void *to, const void *from);

/* Poisons the outputs, and the workspace with `litter`. Then, or some time after, launch. */
void rig_reset(const struct rig *rig, int litter);
int rig_launch(const struct rig *rig, enum phase phase, double *us);

/* Into the twins. */
int rig_run_reference(const struct rig *rig, double *us);

/* Blames the override. Returns a code. */
int rig_find(const struct rig *rig, enum finding finding, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
