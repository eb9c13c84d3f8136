#include "daemon/roles/checked_run/checked_run.h"

#include <sys/param.h>

#include "daemon/roles/checked_run/repeats.h"
#include "daemon/roles/checked_run/speed.h"
#include "kernels/contract/layout.h"

/* Unless it is to check them all, a case checks this many slices, from the first to the last. */
#define SAMPLED_SLICES 16

#define WRONG_RESULT_REPEATS 32
#define AUDIT_TRIES 4

/* Allocating takes longer than most cases do, so a trial process keeps its memory between them. */
static struct arena_memory trial_memory;

static int time_both(const struct guarded_memory *guarded, struct speed *speed)
{
    const struct ovd_operand *operands = guarded->execution->problem->operands;
    struct check_timing *timing = &guarded->request->report->timing;

    for (; speed_needs_more(speed); speed->pairs++) {
        if (repeats_run_alone(guarded, 0, &speed->kernel_us[speed->pairs]) ||
            guarded_run_reference(guarded, true, &speed->reference_us[speed->pairs]))
            return guarded->err->code;
    }
    *timing = speed_judge(speed);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (operands[i].dtype)
            timing->bytes += (uint64_t)(layout_elements(&operands[i].layout) *
                                        ovd_dtype_bytes(operands[i].dtype));
    }
    return 0;
}

/*
 * Runs and checks the selected slice, and then repeats the run. A wrong result is always repeated,
 * because a race often shows first as one, and only repeats tell the two apart.
 */
static int check_slice(struct guarded_memory *guarded, unsigned repeats, struct speed *speed)
{
    struct check_report *report = guarded->request->report;

    if (repeats_run_alone(guarded, guarded->round, speed->kernel_us))
        return guarded->err->code;
    if (!repeats_check_last_run(guarded, speed->reference_us))
        return repeats ? repeats_check(guarded, repeats, *speed->kernel_us) : 0;
    if (report->finding != FINDING_WRONG_RESULT || guarded->request->options.may_vary)
        return guarded->err->code;

    struct error wrong = *guarded->err;
    report->finding = FINDING_NONE;
    if (repeats_check(guarded, WRONG_RESULT_REPEATS, *speed->kernel_us))
        return guarded->err->code;
    return guarded_report(guarded, FINDING_WRONG_RESULT, "%s", wrong.message);
}

/*
 * Decides whether a finding in a sliced run stands. Writes outside the slice are lost, so a correct
 * kernel that reads a sliced output back gives wrong sums in its other outputs. Those then change
 * with the slice. If they do, report that there is no room, so that the override is not denied.
 */
static int confirm_sliced_finding(struct guarded_memory *guarded)
{
    const struct slicing *slicing = &guarded->arena.slicing;
    struct check_report *report = guarded->request->report;
    enum finding finding = report->finding;
    struct error found = *guarded->err;
    struct digests ends[2];
    double us;

    if (finding != FINDING_WRONG_RESULT && finding != FINDING_NONDETERMINISTIC)
        return found.code;
    report->finding = FINDING_NONE;
    for (int end = 0; end < 2; end++) {
        guarded_select(guarded, end ? slicing->count - 1 : 0, true);
        if (repeats_run_alone(guarded, 0, &us))
            return guarded->err->code;
        guarded_digest(guarded, true, &ends[end]);
    }
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (guarded_is_output(guarded, i) && !slicing->is_cut[i] &&
            memcmp(ends[0].of[i], ends[1].of[i], sizeof *ends[0].of) != 0) {
            report->no_room = true;
            *guarded->verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
            return error_set(guarded->err, ERR_LIMIT, "it reads back an output that does not fit");
        }
    }
    return guarded_report(guarded, finding, "%s", found.message);
}

/*
 * Checks the slices on one round of data. Only the slice that is checked first gets repeated runs,
 * so odd rounds go backwards, and both ends get them.
 */
static int run_case(struct guarded_memory *guarded)
{
    const struct check_options *options = &guarded->request->options;
    int64_t count = guarded->arena.slicing.count;
    int64_t visits = options->every_slice ? count : MIN(count, SAMPLED_SLICES);
    /* The check's own runs are the first timed pair, unless the reference ran on only a slice. */
    struct speed speed = {.pairs = count == 1, .is_rough = guarded->arena.is_aliased};

    guarded_fill(guarded, options->round);
    for (int64_t visit = 0; visit < visits; visit++) {
        int64_t slice = visit * (count - 1) / MAX(visits - 1, 1);

        guarded_select(guarded, options->round % 2 ? count - 1 - slice : slice, visit == 0);
        if (check_slice(guarded, visit == 0 ? options->repeats : 0, &speed))
            return count > 1 ? confirm_sliced_finding(guarded) : guarded->err->code;
    }
    return options->timed ? time_both(guarded, &speed) : 0;
}

int checked_run_trial(const struct execution *execution, Ovd__ChildVerdict *verdict,
                      struct error *err)
{
    struct guarded_memory guarded;
    int rc = guarded_open(&guarded, execution, &trial_memory, NULL, verdict, err);

    return guarded_finish(&guarded, rc ? rc : run_case(&guarded));
}

static int audit_once(struct guarded_memory *guarded, unsigned round, double *kernel_us)
{
    double reference_us;

    guarded->request->report->finding = FINDING_NONE;
    guarded_fill(guarded, round);
    guarded_select(guarded, 0, true);
    return repeats_run_alone(guarded, round, kernel_us)
               ? guarded->err->code
               : repeats_check_last_run(guarded, &reference_us);
}

/*
 * Retries an audit after a mismatch. A mismatch that never comes again may be the hardware's fault,
 * so it does not deny the override.
 */
static int audit_again(struct guarded_memory *guarded)
{
    struct check_report *report = guarded->request->report;
    enum finding finding = report->finding;
    struct error first = *guarded->err;
    double us;

    for (unsigned round = 2; round <= AUDIT_TRIES; round++) {
        if (audit_once(guarded, round, &us))
            return guarded->err->code;
    }
    report->finding = finding;
    *guarded->verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
    return error_set(guarded->err, ERR_LIMIT, "a mismatch did not repeat: %s", first.message);
}

int checked_run_audit(const struct execution *execution, const struct plan_memory *memory,
                      double *kernel_us, Ovd__ChildVerdict *verdict, struct error *err)
{
    struct arena_memory copies = {0};
    struct guarded_memory guarded;
    int rc = guarded_open(&guarded, execution, &copies, memory, verdict, err);

    /* Use an odd round, whose poison and poor alignment expose the most faults. */
    if (!rc)
        rc = audit_once(&guarded, 1, kernel_us);
    if (rc && guarded.request->report->finding)
        rc = audit_again(&guarded);
    for (int i = 0; !rc && i < OVD_MAX_OPERANDS; i++) {
        if (guarded_is_output(&guarded, i))
            guarded_copy(&guarded, i, memory->operands[i], guarded.actual.operands[i]);
    }
    rc = guarded_finish(&guarded, rc);
    arena_memory_free(&copies, guarded.device);
    return rc ? error_set(err, err->code, "in an audit: %s", err->message) : 0;
}
