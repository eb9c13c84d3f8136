/*
 * For the RMSNorm planners: partitions a row among blocks and threads. thread_map.cuh applies the
 * result in the kernels, and defines the terms.
 */
#ifndef PARTITION_H
#define PARTITION_H

#include "operands.h"

#define WARP 32
#define PORTABLE_CLUSTER 8
#define STATIC_SHARED_BYTES 8192 /* more than any kernel declares */

enum pass { ONLY_PASS, SUM_PASS, APPLY_PASS };

struct partition {
    int64_t segments, row_threads, thread_packs, rows_per_block;
    int cluster, two_passes;
};

static inline int64_t divide_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

static inline int64_t smaller(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t larger(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int64_t packs_of(const struct ovd_operand *x)
{
    return divide_up(ovd_columns(&x->layout), PACK_BYTES / ovd_dtype_bytes(x->dtype));
}

/* How many packs of `operand` cover the columns of one pack of x. 0 if it is absent. */
static inline int64_t width_of(const struct ovd_operand *operand, const struct ovd_operand *x)
{
    return operand ? ovd_dtype_bytes(operand->dtype) / ovd_dtype_bytes(x->dtype) : 0;
}

/* A cluster must fit in one GPC, and only the largest GPUs have 16 SMs in one. */
static inline int64_t cluster_limit(const struct ovd_target *target)
{
    if (target->sm < 90)
        return 1;
    return target->sm < 110 && target->multiprocessors >= 128 ? 16 : PORTABLE_CLUSTER;
}

/*
 * Splits a row of `packs` into at most `segments`, each for about `row_threads` threads. That
 * number is rounded up to a power of two within a warp, or to whole warps. If the row is one
 * segment, a block takes as many rows as fit in `threads`.
 */
static inline struct partition partition_row(int64_t packs, int64_t segments, int64_t row_threads,
                                             int64_t threads)
{
    struct partition partition = {.row_threads = 1};

    while (partition.row_threads < row_threads && partition.row_threads < WARP)
        partition.row_threads *= 2;
    partition.row_threads *= divide_up(row_threads, partition.row_threads);
    partition.thread_packs = divide_up(packs, segments * partition.row_threads);
    partition.segments = divide_up(packs, partition.row_threads * partition.thread_packs);
    partition.rows_per_block = partition.segments == 1 && partition.row_threads < threads
                                   ? threads / partition.row_threads
                                   : 1;
    return partition;
}

/* The bytes of a block's RowBuffers for a tensor that has `width` packs for each pack of x. */
static inline int64_t row_buffer_bytes(const struct partition *partition, int64_t width,
                                       int misaligned)
{
    int64_t padding = !misaligned                      ? 0
                      : partition->row_threads >= WARP ? 8
                                                       : smaller(partition->row_threads, 2);

    return width ? partition->rows_per_block *
                       (partition->row_threads * partition->thread_packs * width + padding) *
                       PACK_BYTES
                 : 0;
}

static inline void define_partition(struct ovd_plan *plan, const struct ovd_operand *x,
                                    const struct partition *partition,
                                    const struct row_tensors *tensors)
{
    ovd_define(plan, "N", ovd_columns(&x->layout));
    ovd_define(plan, "DTYPE", x->dtype);
    ovd_define(plan, "SEGMENTS", partition->segments);
    ovd_define(plan, "ROW_THREADS", partition->row_threads);
    ovd_define(plan, "THREAD_PACKS", partition->thread_packs);
    ovd_define(plan, "THREADS", partition->row_threads * partition->rows_per_block);
    ovd_define(plan, "CLUSTER", partition->cluster);
    ovd_define(plan, "TWO_PASSES", partition->two_passes);
    ovd_define(plan, "STRIDED", tensors->strided);
    ovd_define(plan, "MISALIGNED", tensors->misaligned);
}

/* Adds a programmatic dependent launch. The kernel must call await_earlier_kernel(). */
static inline struct ovd_launch *launch_early(struct ovd_plan *plan,
                                              const struct ovd_target *target, const char *kernel,
                                              int64_t blocks, int64_t threads)
{
    struct ovd_launch *launch = ovd_launch(plan, kernel, (uint32_t)blocks, (uint32_t)threads);

    launch->early_start = target->sm >= 90;
    return launch;
}

/* With two passes, the workspace starts with each segment's sum, and then each row's total. */
static inline int64_t sums_bytes(const struct partition *partition, int64_t m)
{
    return partition->two_passes ? m * (partition->segments + 1) * (int64_t)sizeof(float) : 0;
}

static inline void pass_sums(struct ovd_launch *launch, const struct partition *partition,
                             int64_t m)
{
    if (partition->two_passes) {
        ovd_pass_workspace(launch, 0);
        ovd_pass_workspace(launch, m * partition->segments * (int64_t)sizeof(float));
    } else {
        ovd_pass_tensor(launch, NULL);
        ovd_pass_tensor(launch, NULL);
    }
}

static inline void launch_totals(struct ovd_plan *plan, const struct ovd_target *target,
                                 const struct partition *partition, int64_t m)
{
    pass_sums(launch_early(plan, target, "row_totals", m, partition->row_threads), partition, m);
}

#endif /* PARTITION_H */
