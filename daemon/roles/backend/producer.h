/*
 * The slow producer, which a trial runs ahead of each launch that has `early_start`. Until the
 * producer ends, the call's memory holds garbage. So a kernel that reads or writes it without
 * waiting gives a wrong result. For C and CUDA.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define PRODUCER_MAX_BUFFERS 9

struct produced_memory {
    uint64_t *words[PRODUCER_MAX_BUFFERS];
    uint64_t counts[PRODUCER_MAX_BUFFERS];
};

struct producer {
    /*
     * The first launch follows the job's own kernels, which may write any operand. A later one
     * follows the plan's own, which write only outputs and workspace.
     */
    struct produced_memory before_first, before_later;
    long long delay_cycles;
    /* Leave the later launches alone, so that they too may start before the producer has ended. */
    bool first_only;
};
