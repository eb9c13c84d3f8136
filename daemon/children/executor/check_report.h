/*
 * The options that the supervisor gives a checked run (one case of a trial, or an audit), and the
 * report that the executor sends back.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Where in its memory a tensor lies. Beyond that memory, a wide range of addresses is unmapped. */
enum placement {
    PLACED_BETWEEN_GUARDS, /* a near write then leaves a mark, which gives its place */
    PLACED_AT_END,         /* any access past its end then faults, even a read */
    PLACED_AT_START,
};

/* An audit uses only the first field. */
struct check_options {
    /* The most memory that the run may allocate. */
    uint64_t memory_bytes;
    uint64_t seed;
    unsigned round; /* of generated data */
    enum placement placement;
    /* A mask of the operands, and then the workspace, that lie between guards all the same. */
    unsigned guarded_buffers;
    unsigned repeats; /* the most further runs of each kind, which look for races */
    bool every_slice; /* of an output that does not fit, and not a sample */
    bool timed;
    bool gpu_bound; /* --gpu-memory set memory_bytes, and not trial_memory */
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
