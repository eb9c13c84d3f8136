/*
 * The options that the supervisor gives a checked run (one size of a trial, or an audit), and the
 * report that the executor sends back.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct check_options {
    /* The most memory that the run may allocate. */
    uint64_t memory_bytes;
    uint64_t seed;
    bool gpu_bound; /* --gpu-memory set memory_bytes, and not trial_memory */
    bool brief;     /* run few rounds and repeats, and do not time the kernel */
    bool may_vary;  /* the override is declared nondeterministic */
};

/* What a checked run found wrong with an override. */
enum finding {
    FINDING_NONE,
    FINDING_WRONG_RESULT,
    FINDING_STRAY_WRITE,
    FINDING_NONDETERMINISTIC,
    FINDING_COUNT
};

struct check_timing {
    double kernel_us, reference_us;
    uint64_t bytes; /* the size of all operands together */
    bool slower;
};

struct check_report {
    /*
     * An enum finding. It comes with CHILD_FAULT, or with CHILD_REFUSED if an audit's mismatch did
     * not happen again.
     */
    uint32_t finding;
    /* The tensors did not fit, so nothing was learnt about the override. */
    bool no_room;
    struct check_timing timing;
};
