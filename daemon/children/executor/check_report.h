/* What the supervisor asks of an exam or an audit, and what the executor tells it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct check_terms {
    uint64_t memory_bytes;
    uint64_t seed;
    bool gpu_bound; /* memory_bytes is what --gpu-memory leaves, and not the policy's limit */
    bool brief;     /* few rounds and repeats, and no timing */
    bool may_vary;  /* the override is declared nondeterministic */
};

enum finding { FINDING_NONE, FINDING_WRONG, FINDING_STRAY, FINDING_UNSTEADY, FINDING_COUNT };

struct check_timing {
    double kernel_us, reference_us;
    uint64_t bytes; /* in the operands */
    bool slower;
};

struct check_report {
    uint32_t finding; /* with CHILD_FAULT, or with CHILD_REFUSED if it did not repeat */
    bool no_room;
    struct check_timing timing;
};
