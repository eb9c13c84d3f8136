#include "daemon/roles/checked_run/checked_run.h"

#include <sys/param.h>

#include "base/clock.h"
#include "daemon/roles/backend/neighbour.h"
#include "daemon/roles/checked_run/results.h"
#include "daemon/roles/checked_run/speed.h"
#include "daemon/roles/checked_run/stray_writes.h"
#include "kernels/contract/layout.h"

#define SMALL_ROUNDS 8
#define LARGE_ROUNDS 2
#define REPEATED_ROUNDS 2 /* one with the tensors well aligned, one badly */

/*
 * To find races, a run is repeated as often as fits in the budget, within these bounds. That is
 * done first alone, and then beside the neighbour, a kernel that competes for the device.
 */
#define MIN_REPEATS 2
#define MAX_REPEATS 32
#define REPEAT_BUDGET_MS 20

/*
 * How long the neighbour may run. A kernel that needs whole multiprocessors waits for it to end, so
 * it may take only half of the extra time that the watchdog allows for that wait.
 */
#define NEIGHBOUR_MIN_US 10e3
#define NEIGHBOUR_MAX_US (NEIGHBOUR_ALLOWANCE_MS * 500.0)

/* A brief run checks at most this many slices, spread from the first to the last. */
#define BRIEF_SLICES 16

#define AUDIT_TRIES 4

/*
 * The workspace starts with each of these bytes in turn, which exposes a kernel that reads it
 * before writing it.
 */
static const int WORKSPACE_FILLS[] = {0xff, 0, 0x7f};

static int run_alone(const struct guarded_memory *guarded, unsigned turn, double *us)
{
    guarded_reset(guarded, WORKSPACE_FILLS[turn % 3]);
    return guarded_launch(guarded, PHASE_KERNEL, us);
}

static int run_with_neighbour(const struct guarded_memory *guarded, unsigned turn, double alone_us)
{
    double us;

    guarded_reset(guarded, WORKSPACE_FILLS[turn % 3]);
    guarded->device->start_neighbour(guarded->arena.neighbour_memory,
                                     MIN(NEIGHBOUR_MIN_US + 2 * alone_us, NEIGHBOUR_MAX_US));

    int rc = guarded_launch(guarded, PHASE_WITH_NEIGHBOUR, &us);
    if (!guarded->device->stop_neighbour() && !rc)
        rc = guarded_report(guarded, FINDING_STRAY_WRITE, "it wrote to the memory of a neighbour");
    return rc;
}

static int check_last_run(struct guarded_memory *guarded, double *reference_us)
{
    return stray_writes_check(guarded) ? guarded->err->code : results_check(guarded, reference_us);
}

/*
 * Checks that the last run's outputs have the digests `first`. If they differ and the override is
 * declared nondeterministic, it is enough that they are accurate.
 */
static int compare_with_first(struct guarded_memory *guarded, const struct digests *first,
                              bool with_neighbour)
{
    struct digests now;
    int output = 0;
    double us;

    guarded_digest(guarded, true, &now);
    while (output < OVD_MAX_OPERANDS && !memcmp(now.of[output], first->of[output], sizeof *now.of))
        output++;
    if (output == OVD_MAX_OPERANDS)
        return 0;

    int rc = check_last_run(guarded, &us);
    if (guarded->request->options.may_vary ||
        (rc && guarded->request->report->finding != FINDING_WRONG_RESULT))
        return rc;
    return guarded_report(guarded, FINDING_NONDETERMINISTIC,
                          "the same inputs gave other bits in %s %s%s%s",
                          guarded->execution->problem->operands[output].name,
                          with_neighbour ? "beside a neighbour" : "on another run", rc ? ": " : "",
                          rc ? guarded->err->message : "");
}

static int repeat(struct guarded_memory *guarded, const struct digests *first, double alone_us,
                  bool with_neighbour)
{
    uint64_t until_ns = clock_after_ms(guarded->request->options.brief ? 0 : REPEAT_BUDGET_MS);
    double us;

    for (unsigned turn = 1; turn <= MAX_REPEATS; turn++) {
        if ((with_neighbour ? run_with_neighbour(guarded, turn, alone_us)
                            : run_alone(guarded, turn, &us)) ||
            compare_with_first(guarded, first, with_neighbour))
            return guarded->err->code;
        if (turn >= MIN_REPEATS && clock_now_ns() > until_ns)
            break;
    }
    return 0;
}

static int time_both(const struct guarded_memory *guarded, struct speed *speed)
{
    const struct ovd_operand *operands = guarded->execution->problem->operands;
    struct check_timing *timing = &guarded->request->report->timing;

    for (; speed_needs_more(speed); speed->pairs++) {
        if (run_alone(guarded, 0, &speed->kernel_us[speed->pairs]) ||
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
 * Runs and checks the selected slice, and repeats the run if `repeated`. A wrong result is always
 * repeated, because a race often shows first as one, and only repeats tell the two apart.
 */
static int check_slice(struct guarded_memory *guarded, bool repeated, struct speed *speed)
{
    struct digests first;

    if (run_alone(guarded, guarded->round, speed->kernel_us))
        return guarded->err->code;

    int rc = check_last_run(guarded, speed->reference_us);
    if (rc ? guarded->request->report->finding != FINDING_WRONG_RESULT ||
                 guarded->request->options.may_vary
           : !repeated)
        return rc;

    struct error wrong = *guarded->err;
    guarded->request->report->finding = FINDING_NONE;
    guarded_digest(guarded, true, &first);
    if (repeat(guarded, &first, *speed->kernel_us, false) ||
        repeat(guarded, &first, *speed->kernel_us, true))
        return guarded->err->code;
    return rc ? guarded_report(guarded, FINDING_WRONG_RESULT, "%s", wrong.message)
              : stray_writes_check(guarded);
}

/*
 * Decides whether a finding in a sliced run stands. Writes outside the slice are lost, so a correct
 * kernel that reads a sliced output back gives wrong sums in its other outputs. Those then change
 * with the slice. If they do, report that there is no room, so that the trial tries a smaller size.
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
        if (run_alone(guarded, 0, &us))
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
 * Checks every slice on one set of data. Only the slice that is checked first gets repeated runs,
 * so odd rounds go backwards, and both ends get them.
 */
static int run_round(struct guarded_memory *guarded, unsigned round)
{
    bool brief = guarded->request->options.brief;
    int64_t count = guarded->arena.slicing.count, visits = brief ? MIN(count, BRIEF_SLICES) : count;
    /* The check's own runs are the first timed pair, unless the reference ran on only a slice. */
    struct speed speed = {.pairs = count == 1, .is_rough = guarded->arena.is_aliased};

    guarded_fill(guarded, round);
    for (int64_t visit = 0; visit < visits; visit++) {
        int64_t slice = visit * (count - 1) / MAX(visits - 1, 1);

        guarded_select(guarded, round % 2 ? count - 1 - slice : slice, visit == 0);
        if (check_slice(guarded, visit == 0 && round < REPEATED_ROUNDS, &speed))
            return count > 1 ? confirm_sliced_finding(guarded) : guarded->err->code;
    }
    return brief || round > 0 ? 0 : time_both(guarded, &speed);
}

int checked_run_trial(const struct execution *execution, Ovd__ChildVerdict *verdict,
                      struct error *err)
{
    struct guarded_memory guarded;
    int rc = guarded_open(&guarded, execution, NULL, verdict, err);
    bool many = !guarded.request->options.brief && !guarded.arena.is_aliased &&
                guarded.arena.operand_bytes <= guarded.device->small_bytes;

    if (!rc)
        guarded.device->set(guarded.arena.neighbour_memory.at, NEIGHBOUR_BYTE,
                            guarded.arena.neighbour_memory.bytes);
    for (unsigned round = 0; !rc && round < (many ? SMALL_ROUNDS : LARGE_ROUNDS); round++)
        rc = run_round(&guarded, round);
    return guarded_close(&guarded, rc);
}

static int audit_once(struct guarded_memory *guarded, unsigned round, double *kernel_us)
{
    double reference_us;

    guarded->request->report->finding = FINDING_NONE;
    guarded_fill(guarded, round);
    guarded_select(guarded, 0, true);
    return run_alone(guarded, round, kernel_us) ? guarded->err->code
                                                : check_last_run(guarded, &reference_us);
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
    struct guarded_memory guarded;
    int rc = guarded_open(&guarded, execution, memory, verdict, err);

    /* Use an odd round, whose poison and poor alignment expose the most faults. */
    if (!rc)
        rc = audit_once(&guarded, 1, kernel_us);
    if (rc && guarded.request->report->finding)
        rc = audit_again(&guarded);
    for (int i = 0; !rc && i < OVD_MAX_OPERANDS; i++) {
        if (guarded_is_output(&guarded, i))
            guarded_copy(&guarded, i, memory->operands[i], guarded.actual.operands[i]);
    }
    if (guarded_close(&guarded, rc))
        return error_set(err, err->code, "in an audit: %s", err->message);
    return 0;
}
