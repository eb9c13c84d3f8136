#include "cut.h"

#define BLOCK 512
#define RING_BYTES (30 << 10) /* reads in flight: with many more, memory gets slower */
#define MAX_HELD_COLUMNS 32
#define BLOCK_PACKS (4 * BLOCK)
#define TWO_PASS_WAVES 4
#define ADDERS 512

enum { DY, X, DRESIDUAL, DX };
static const char *const ROW_NAMES[] = {"dy", "x", "dresidual", "dx"};

struct job {
    struct row_tensors tensors;
    const struct ovd_operand *x, *weight, *dweight, *dbias;
    int64_t m, sums;
    struct cut cut;
    int64_t stages, crews;
};

static int64_t stage_bytes(const struct job *job, const struct cut *cut)
{
    const struct row_tensors *tensors = &job->tensors;

    return window_bytes(cut, 1, tensors->shifted) +
           window_bytes(cut, width_of(tensors->operands[DY], job->x), tensors->shifted) +
           window_bytes(cut, width_of(tensors->operands[DRESIDUAL], job->x), tensors->shifted);
}

/* The weights, and the windows on dx. */
static int64_t fixed_bytes(const struct job *job, const struct cut *cut)
{
    return cut->lanes * cut->held * width_of(job->weight, job->x) * PACK_BYTES +
           window_bytes(cut, job->tensors.shifted, 1);
}

static int64_t stages_that_fit(const struct job *job, const struct cut *cut,
                               const struct ovd_target *target)
{
    return (target->max_shared_bytes - STATIC_SHARED_BYTES - fixed_bytes(job, cut)) /
           stage_bytes(job, cut);
}

/*
 * Of a thread's 128, those for its share of a row and its column sums. The others unpack and shift,
 * which takes a few more of them from sm_100 on.
 */
static int64_t row_registers(const struct job *job, const struct ovd_target *target)
{
    int64_t spare = target->sm >= 100 ? 8 : 0;

    if (job->tensors.shifted)
        return width_of(job->weight, job->x) > 1 || job->dbias ? 56 : 64 - spare;
    return (job->x->dtype == OVD_F32 ? 96 : 80) - spare;
}

/* Each pack of each input takes registers for its address too, and more in an awkward layout. */
static int64_t most_addressed(const struct job *job)
{
    int adds = job->tensors.operands[DRESIDUAL] != NULL, sliced = job->tensors.sliced;

    if (job->tensors.shifted)
        return adds ? 2 : sliced || packs_of(job->x) > BLOCK_PACKS ? 3 : 4;
    return !adds ? 8 : sliced ? 3 : 4;
}

/* The most packs of a row that a thread of a full block takes without spilling registers. */
static int64_t most_held(const struct job *job, const struct ovd_target *target)
{
    int64_t values = PACK_BYTES / ovd_dtype_bytes(job->x->dtype);
    int64_t packs = 1 + width_of(job->tensors.operands[DY], job->x) +
                    width_of(job->tensors.operands[DRESIDUAL], job->x);
    int64_t registers = packs * 4 + job->sums * values;
    struct cut cut = {.parts = 1, .lanes = BLOCK, .teams = 1};

    cut.held = smaller(row_registers(job, target) / registers, MAX_HELD_COLUMNS / values);
    cut.held = smaller(cut.held, most_addressed(job));
    while (cut.held > 1 && stages_that_fit(job, &cut, target) < 1)
        cut.held--;
    return cut.held;
}

static struct cut choose_cut(const struct job *job, const struct ovd_target *target)
{
    int64_t packs = packs_of(job->x), most = most_held(job, target);
    /* Shifted rows cost a thread more for each row, so it takes more of one. */
    int64_t held = smaller(job->tensors.shifted && packs > WARP ? 4 : 2, most);
    int64_t parts = 1;

    while (packs > parts * smaller(BLOCK_PACKS, most * BLOCK) && parts < cluster_limit(target))
        parts *= 2;

    int apart = packs > parts * most * BLOCK, sums_rows = job->tensors.operands[DX] != NULL;
    if (apart) {
        held = smaller(held, 2); /* both passes are in one kernel, which leaves fewer registers */
        parts = divide_up(packs, held * BLOCK);
    }

    struct cut cut = cut_row(packs, parts, smaller(divide_up(packs, parts * held), BLOCK), BLOCK);
    /* The slack around each of many narrow windows can be more than a small GPU has room for. */
    while (cut.teams > 1 && stages_that_fit(job, &cut, target) < 1)
        cut.teams /= 2;
    cut.two_passes = sums_rows && apart;
    cut.cluster = sums_rows && !apart && cut.parts > 1;
    return cut;
}

/*
 * A block takes a multiprocessor, and all crews should run at once. A cluster must lie within one
 * group of multiprocessors, and groups differ in size, so clusters past a pair leave some unused.
 */
static int64_t choose_crews(const struct job *job, const struct ovd_target *target)
{
    int64_t blocks = target->multiprocessors;

    if (job->cut.cluster && job->cut.parts > 2)
        blocks = blocks * 7 / 8;
    else if (!job->cut.cluster && job->cut.parts > 1)
        blocks *= TWO_PASS_WAVES;
    return smaller(divide_up(job->m, job->cut.teams),
                   blocks > job->cut.parts ? blocks / job->cut.parts : 1);
}

static void pass_partials(struct ovd_launch *launch, const struct job *job)
{
    if (job->sums)
        ovd_pass_workspace(launch, sums_bytes(&job->cut, job->m));
    else
        ovd_pass_tensor(launch, NULL);
}

static void launch_pass(const struct ovd_problem *problem, const struct ovd_target *target,
                        const struct job *job, enum pass pass, struct ovd_plan *plan)
{
    const struct cut *cut = &job->cut;
    struct ovd_launch *launch = launch_early(plan, target, "rms_norm_backward",
                                             job->crews * cut->parts, cut->lanes * cut->teams);
    int64_t bytes = job->stages * stage_bytes(job, cut) + fixed_bytes(job, cut);

    /* Over half keeps a second block off the multiprocessor, where it would double the work. */
    launch->shared_bytes = (uint32_t)larger(bytes, target->max_shared_bytes / 2 + 1);
    pass_rows(launch, &job->tensors);
    ovd_pass_tensor(launch, ovd_operand(problem, "rstd"));
    ovd_pass_tensor(launch, job->weight);
    ovd_pass_scalar(launch, problem, "weight_offset");
    ovd_pass_integer(launch, job->m);
    ovd_pass_integer(launch, pass);
    pass_sums(launch, cut, job->m);
    pass_partials(launch, job);
}

/* Enough threads share a column that each has only a few crews to add. */
static void launch_adders(const struct ovd_target *target, const struct job *job,
                          struct ovd_plan *plan)
{
    int64_t depth = 1;

    while (depth * 8 < job->crews && depth < ADDERS / WARP)
        depth *= 2;

    int64_t columns = ADDERS / depth;
    struct ovd_launch *launch = launch_early(
        plan, target, "add_crews", divide_up(ovd_columns(&job->x->layout), columns), columns);
    launch->grid[1] = (uint32_t)job->sums;
    launch->block[1] = (uint32_t)depth;
    pass_partials(launch, job);
    ovd_pass_integer(launch, job->crews);
    ovd_pass_tensor(launch, job->dweight);
    ovd_pass_tensor(launch, job->dbias);
}

static void define_job(const struct ovd_problem *problem, const struct job *job,
                       struct ovd_plan *plan)
{
    define_cut(plan, job->x, &job->cut, &job->tensors);
    ovd_define(plan, "DY_DTYPE", job->tensors.operands[DY]->dtype);
    ovd_define(plan, "WEIGHT", dtype_of(job->weight));
    ovd_define(plan, "SHIFTED_VECTORS", is_unaligned(job->weight));
    ovd_define(plan, "OFFSET", ovd_scalar(problem, "weight_offset") != 0);
    ovd_define(plan, "DRESIDUAL", job->tensors.operands[DRESIDUAL] != NULL);
    ovd_define(plan, "DX", job->tensors.operands[DX] != NULL);
    ovd_define(plan, "DWEIGHT", dtype_of(job->dweight));
    ovd_define(plan, "DBIAS", dtype_of(job->dbias));
    ovd_define(plan, "STAGES", job->stages);
    ovd_define(plan, "ADDERS", ADDERS);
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
    job.cut = choose_cut(&job, target);
    job.crews = choose_crews(&job, target);
    job.stages = smaller(divide_up(RING_BYTES, stage_bytes(&job, &job.cut)),
                         stages_that_fit(&job, &job.cut, target));
    define_job(problem, &job, plan);

    plan->workspace_bytes = sums_bytes(&job.cut, job.m) + job.sums * job.crews *
                                                              ovd_columns(&job.x->layout) *
                                                              (int64_t)sizeof(float);
    if (job.cut.two_passes) {
        launch_pass(problem, target, &job, SUM_PASS, plan);
        launch_totals(plan, target, &job.cut, job.m);
    }
    launch_pass(problem, target, &job, job.cut.two_passes ? APPLY_PASS : ONLY_PASS, plan);
    if (job.sums)
        launch_adders(target, &job, plan);
}
