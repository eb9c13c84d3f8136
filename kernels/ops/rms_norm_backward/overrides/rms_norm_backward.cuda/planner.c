/* Partitions rows for kernel.cu within a thread's registers and a block's shared memory. */
#include "partition.h"

#define BLOCK 512
#define PIPELINE_BYTES (30 << 10) /* reads in flight; many more slow DRAM down */
#define MAX_THREAD_COLUMNS 32
#define BLOCK_PACKS (4 * BLOCK)
#define TWO_PASS_WAVES 4
#define REDUCE_THREADS 512

enum { DY, X, DRESIDUAL, DX };
static const char *const ROW_NAMES[] = {"dy", "x", "dresidual", "dx"};

struct job {
    struct row_tensors tensors;
    const struct ovd_operand *x, *weight, *dweight, *dbias;
    int64_t m, sums;
    struct partition partition;
    int64_t stages, block_groups;
};

static int64_t stage_bytes(const struct job *job, const struct partition *partition)
{
    const struct row_tensors *tensors = &job->tensors;

    return row_buffer_bytes(partition, 1, tensors->misaligned) +
           row_buffer_bytes(partition, width_of(tensors->operands[DY], job->x),
                            tensors->misaligned) +
           row_buffer_bytes(partition, width_of(tensors->operands[DRESIDUAL], job->x),
                            tensors->misaligned);
}

/* Shared memory outside the stages: the weights, and the buffers for dx. */
static int64_t fixed_bytes(const struct job *job, const struct partition *partition)
{
    return partition->row_threads * partition->thread_packs * width_of(job->weight, job->x) *
               PACK_BYTES +
           row_buffer_bytes(partition, job->tensors.misaligned, 1);
}

static int64_t stages_that_fit(const struct job *job, const struct partition *partition,
                               const struct ovd_target *target)
{
    return (target->max_shared_bytes - STATIC_SHARED_BYTES - fixed_bytes(job, partition)) /
           stage_bytes(job, partition);
}

/*
 * How many of a thread's 128 registers may hold row data and column sums. The rest go to unpacking
 * and shifting, which take a few more from sm_100 on.
 */
static int64_t row_registers(const struct job *job, const struct ovd_target *target)
{
    int64_t spare = target->sm >= 100 ? 8 : 0;

    if (job->tensors.misaligned)
        return width_of(job->weight, job->x) > 1 || job->dbias ? 56 : 64 - spare;
    return (job->x->dtype == OVD_F32 ? 96 : 80) - spare;
}

/* Addresses limit a thread's packs too: each takes registers, and more in an awkward layout. */
static int64_t max_addressed_packs(const struct job *job)
{
    int adds = job->tensors.operands[DRESIDUAL] != NULL, strided = job->tensors.strided;

    if (job->tensors.misaligned)
        return adds ? 2 : strided || packs_of(job->x) > BLOCK_PACKS ? 3 : 4;
    return !adds ? 8 : strided ? 3 : 4;
}

/* The most packs of a row that a thread of a full block can hold without spilling. */
static int64_t max_thread_packs(const struct job *job, const struct ovd_target *target)
{
    int64_t values = PACK_BYTES / ovd_dtype_bytes(job->x->dtype);
    int64_t packs = 1 + width_of(job->tensors.operands[DY], job->x) +
                    width_of(job->tensors.operands[DRESIDUAL], job->x);
    int64_t registers = packs * 4 + job->sums * values;
    struct partition partition = {.segments = 1, .row_threads = BLOCK, .rows_per_block = 1};

    partition.thread_packs =
        smaller(row_registers(job, target) / registers, MAX_THREAD_COLUMNS / values);
    partition.thread_packs = smaller(partition.thread_packs, max_addressed_packs(job));
    while (partition.thread_packs > 1 && stages_that_fit(job, &partition, target) < 1)
        partition.thread_packs--;
    return partition.thread_packs;
}

static struct partition choose_partition(const struct job *job, const struct ovd_target *target)
{
    int64_t packs = packs_of(job->x), max_packs = max_thread_packs(job, target);
    /* Misaligned rows have a higher fixed cost for each thread, so each takes more packs. */
    int64_t thread_packs = smaller(job->tensors.misaligned && packs > WARP ? 4 : 2, max_packs);
    int64_t segments = 1;

    while (packs > segments * smaller(BLOCK_PACKS, max_packs * BLOCK) &&
           segments < cluster_limit(target))
        segments *= 2;

    int exceeds_cluster = packs > segments * max_packs * BLOCK,
        sums_rows = job->tensors.operands[DX] != NULL;
    if (exceeds_cluster) {
        thread_packs =
            smaller(thread_packs, 2); /* one kernel has both passes, so fewer registers are free */
        segments = divide_up(packs, thread_packs * BLOCK);
    }

    struct partition partition = partition_row(
        packs, segments, smaller(divide_up(packs, segments * thread_packs), BLOCK), BLOCK);
    /* With many narrow rows, the buffers' padding can exceed a small GPU's shared memory. */
    while (partition.rows_per_block > 1 && stages_that_fit(job, &partition, target) < 1)
        partition.rows_per_block /= 2;
    partition.two_passes = sums_rows && exceeds_cluster;
    partition.cluster = sums_rows && !exceeds_cluster && partition.segments > 1;
    return partition;
}

/*
 * A block fills an SM, and all block groups should be resident at once. A cluster must fit in one
 * GPC, and GPCs differ in size, so clusters of more than two blocks leave some SMs unused.
 */
static int64_t choose_block_groups(const struct job *job, const struct ovd_target *target)
{
    int64_t blocks = target->multiprocessors;

    if (job->partition.cluster && job->partition.segments > 2)
        blocks = blocks * 7 / 8;
    else if (!job->partition.cluster && job->partition.segments > 1)
        blocks *= TWO_PASS_WAVES;
    return smaller(divide_up(job->m, job->partition.rows_per_block),
                   blocks > job->partition.segments ? blocks / job->partition.segments : 1);
}

static void pass_partials(struct ovd_launch *launch, const struct job *job)
{
    if (job->sums)
        ovd_pass_workspace(launch, sums_bytes(&job->partition, job->m));
    else
        ovd_pass_tensor(launch, NULL);
}

static void launch_pass(const struct ovd_problem *problem, const struct ovd_target *target,
                        const struct job *job, enum pass pass, struct ovd_plan *plan)
{
    const struct partition *partition = &job->partition;
    struct ovd_launch *launch =
        launch_early(plan, target, "rms_norm_backward", job->block_groups * partition->segments,
                     partition->row_threads * partition->rows_per_block);
    int64_t bytes = job->stages * stage_bytes(job, partition) + fixed_bytes(job, partition);

    /* Taking over half of the shared memory stops two blocks sharing an SM while another idles. */
    launch->shared_bytes = (uint32_t)larger(bytes, target->max_shared_bytes / 2 + 1);
    pass_rows(launch, &job->tensors);
    ovd_pass_tensor(launch, ovd_operand(problem, "rstd"));
    ovd_pass_tensor(launch, job->weight);
    ovd_pass_scalar(launch, problem, "weight_offset");
    ovd_pass_integer(launch, job->m);
    ovd_pass_integer(launch, pass);
    pass_sums(launch, partition, job->m);
    pass_partials(launch, job);
}

/* Enough threads share a column that each adds only a few partial sums. */
static void launch_reduction(const struct ovd_target *target, const struct job *job,
                             struct ovd_plan *plan)
{
    int64_t column_threads = 1;

    while (column_threads * 8 < job->block_groups && column_threads < REDUCE_THREADS / WARP)
        column_threads *= 2;

    int64_t columns = REDUCE_THREADS / column_threads;
    struct ovd_launch *launch = launch_early(
        plan, target, "reduce_partials", divide_up(ovd_columns(&job->x->layout), columns), columns);
    launch->grid[1] = (uint32_t)job->sums;
    launch->block[1] = (uint32_t)column_threads;
    pass_partials(launch, job);
    ovd_pass_integer(launch, job->block_groups);
    ovd_pass_tensor(launch, job->dweight);
    ovd_pass_tensor(launch, job->dbias);
}

static void define_job(const struct ovd_problem *problem, const struct job *job,
                       struct ovd_plan *plan)
{
    define_partition(plan, job->x, &job->partition, &job->tensors);
    ovd_define(plan, "DY_DTYPE", job->tensors.operands[DY]->dtype);
    ovd_define(plan, "WEIGHT", dtype_of(job->weight));
    ovd_define(plan, "MISALIGNED_VECTORS", is_unaligned(job->weight));
    ovd_define(plan, "OFFSET", ovd_scalar(problem, "weight_offset") != 0);
    ovd_define(plan, "DRESIDUAL", job->tensors.operands[DRESIDUAL] != NULL);
    ovd_define(plan, "DX", job->tensors.operands[DX] != NULL);
    ovd_define(plan, "DWEIGHT", dtype_of(job->dweight));
    ovd_define(plan, "DBIAS", dtype_of(job->dbias));
    ovd_define(plan, "STAGES", job->stages);
    ovd_define(plan, "REDUCE_THREADS", REDUCE_THREADS);
}

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    if (declines(problem, plan))
        return;

    struct job job = {
        .tensors = find_rows(problem, ROW_NAMES),
        .x = ovd_operand(problem, "x"),
        .weight = ovd_operand(problem, "weight"),
        .dweight = ovd_operand(problem, "dweight"),
        .dbias = ovd_operand(problem, "dbias"),
    };
    job.m = ovd_rows(&job.x->layout);
    job.sums = (job.dweight != NULL) + (job.dbias != NULL);
    job.partition = choose_partition(&job, target);
    job.block_groups = choose_block_groups(&job, target);
    job.stages = smaller(divide_up(PIPELINE_BYTES, stage_bytes(&job, &job.partition)),
                         stages_that_fit(&job, &job.partition, target));
    define_job(problem, &job, plan);

    plan->workspace_bytes = sums_bytes(&job.partition, job.m) + job.sums * job.block_groups *
                                                                    ovd_columns(&job.x->layout) *
                                                                    (int64_t)sizeof(float);
    if (job.partition.two_passes) {
        launch_pass(problem, target, &job, SUM_PASS, plan);
        launch_totals(plan, target, &job.partition, job.m);
    }
    launch_pass(problem, target, &job, job.partition.two_passes ? APPLY_PASS : ONLY_PASS, plan);
    if (job.sums)
        launch_reduction(target, &job, plan);
}
