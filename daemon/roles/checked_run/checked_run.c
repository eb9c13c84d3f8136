/* The order of an exam's runs and checks. */
#include "daemon/roles/checked_run/checked_run.h"

#include <sys/param.h>

#include "base/clock.h"
#include "daemon/roles/backend/neighbour.h"
#include "daemon/roles/checked_run/inspect.h"
#include "daemon/roles/checked_run/speed.h"
#include "kernels/contract/layout.h"

#define SMALL_ROUNDS 8
#define LARGE_ROUNDS 2
#define REPEATED_ROUNDS 2 /* with the tensors at their best addresses, and at their worst */

/* Alone, and then as many again beside the neighbour. */
#define MIN_REPEATS 2
#define MAX_REPEATS 32
#define REPEAT_BUDGET_MS 20

/* A kernel that needs whole multiprocessors waits this long, so the watchdog allows for it. */
#define NEIGHBOUR_MIN_LIFE_US 10e3
#define NEIGHBOUR_MAX_LIFE_US (CROWDED_ALLOWANCE_MS * 500.0)

/* A brief exam checks no more of its slices than this, from the first to the last. */
#define BRIEF_SLICES 16

#define AUDIT_TRIES 4

static const int LITTER[] = {0xff, 0, 0x7f};

static int run_alone(const struct rig *rig, unsigned turn, double *us)
{
    rig_reset(rig, LITTER[turn % 3]);
    return rig_launch(rig, PHASE_KERNEL, us);
}

static int run_crowded(const struct rig *rig, unsigned turn, double alone_us)
{
    double us;

    rig_reset(rig, LITTER[turn % 3]);
    rig->kit->crowd(rig->arena.pasture,
                    MIN(NEIGHBOUR_MIN_LIFE_US + 2 * alone_us, NEIGHBOUR_MAX_LIFE_US));

    int rc = rig_launch(rig, PHASE_CROWDED, &us);
    if (!rig->kit->disperse() && !rc)
        rc = rig_find(rig, FINDING_STRAY, "it wrote to the memory of a neighbour");
    return rc;
}

static int inspect(struct rig *rig, double *reference_us)
{
    return inspect_strays(rig) ? rig->err->code : inspect_results(rig, reference_us);
}

static int compare_with_first(struct rig *rig, const struct digests *first, bool crowded)
{
    struct digests now;
    int output = 0;
    double us;

    rig_digest(rig, true, &now);
    while (output < OVD_MAX_OPERANDS && !memcmp(now.of[output], first->of[output], sizeof *now.of))
        output++;
    if (output == OVD_MAX_OPERANDS)
        return 0;

    int rc = inspect(rig, &us);
    if (rig->order->terms.may_vary || (rc && rig->order->report->finding != FINDING_WRONG))
        return rc;
    return rig_find(rig, FINDING_UNSTEADY, "the same inputs gave other bits in %s %s%s%s",
                    rig->execution->problem->operands[output].name,
                    crowded ? "beside a neighbour" : "on another run", rc ? ": " : "",
                    rc ? rig->err->message : "");
}

static int repeat(struct rig *rig, const struct digests *first, double alone_us, bool crowded)
{
    uint64_t until_ns = clock_after_ms(rig->order->terms.brief ? 0 : REPEAT_BUDGET_MS);
    double us;

    for (unsigned turn = 1; turn <= MAX_REPEATS; turn++) {
        if ((crowded ? run_crowded(rig, turn, alone_us) : run_alone(rig, turn, &us)) ||
            compare_with_first(rig, first, crowded))
            return rig->err->code;
        if (turn >= MIN_REPEATS && clock_now_ns() > until_ns)
            break;
    }
    return 0;
}

static int time_both(const struct rig *rig, struct speed *speed)
{
    const struct ovd_operand *operands = rig->execution->problem->operands;
    struct check_timing *timing = &rig->order->report->timing;

    for (; speed_needs_more(speed); speed->pairs++) {
        if (run_alone(rig, 0, &speed->kernel_us[speed->pairs]) ||
            rig_run_reference(rig, true, &speed->reference_us[speed->pairs]))
            return rig->err->code;
    }
    *timing = speed_judge(speed);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (operands[i].dtype)
            timing->bytes += (uint64_t)(layout_elements(&operands[i].layout) *
                                        ovd_dtype_bytes(operands[i].dtype));
    }
    return 0;
}

/* A race often shows first as a wrong result. Repeats tell it from a plain mistake. */
static int check_slice(struct rig *rig, bool repeated, struct speed *speed)
{
    struct digests first;

    if (run_alone(rig, rig->round, speed->kernel_us))
        return rig->err->code;

    int rc = inspect(rig, speed->reference_us);
    if (rc ? rig->order->report->finding != FINDING_WRONG || rig->order->terms.may_vary : !repeated)
        return rc;

    struct error wrong = *rig->err;
    rig->order->report->finding = FINDING_NONE;
    rig_digest(rig, true, &first);
    if (repeat(rig, &first, *speed->kernel_us, false) ||
        repeat(rig, &first, *speed->kernel_us, true))
        return rig->err->code;
    return rc ? rig_find(rig, FINDING_WRONG, "%s", wrong.message) : inspect_strays(rig);
}

/*
 * After a finding in a sliced exam. The whole outputs of a kernel that reads back what it wrote to
 * a cut one depend on which slice is kept. It may be right, and only a smaller size can tell.
 */
static int doubt_slicing(struct rig *rig)
{
    const struct slicing *slicing = &rig->arena.slicing;
    struct check_report *report = rig->order->report;
    enum finding finding = report->finding;
    struct error found = *rig->err;
    struct digests ends[2];
    double us;

    if (finding != FINDING_WRONG && finding != FINDING_UNSTEADY)
        return found.code;
    report->finding = FINDING_NONE;
    for (int end = 0; end < 2; end++) {
        rig_select(rig, end ? slicing->count - 1 : 0, true);
        if (run_alone(rig, 0, &us))
            return rig->err->code;
        rig_digest(rig, true, &ends[end]);
    }
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (rig_is_output(rig, i) && !slicing->is_cut[i] &&
            memcmp(ends[0].of[i], ends[1].of[i], sizeof *ends[0].of) != 0) {
            report->no_room = true;
            *rig->verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
            return error_set(rig->err, ERR_LIMIT, "it reads back an output that does not fit");
        }
    }
    return rig_find(rig, finding, "%s", found.message);
}

/* The first slice of a round is the one that is repeated, so odd rounds begin with the last. */
static int hold_round(struct rig *rig, unsigned round)
{
    bool brief = rig->order->terms.brief;
    int64_t count = rig->arena.slicing.count, visits = brief ? MIN(count, BRIEF_SLICES) : count;
    /* The reference's time for a slice is not that of the call. */
    struct speed speed = {.pairs = count == 1, .is_rough = rig->arena.is_aliased};

    rig_fill(rig, round);
    for (int64_t visit = 0; visit < visits; visit++) {
        int64_t slice = visit * (count - 1) / MAX(visits - 1, 1);

        rig_select(rig, round % 2 ? count - 1 - slice : slice, visit == 0);
        if (check_slice(rig, visit == 0 && round < REPEATED_ROUNDS, &speed))
            return count > 1 ? doubt_slicing(rig) : rig->err->code;
    }
    return brief || round > 0 ? 0 : time_both(rig, &speed);
}

int exam_hold(const struct execution *execution, Ovd__ChildVerdict *verdict, struct error *err)
{
    struct rig rig;
    int rc = rig_open(&rig, execution, NULL, verdict, err);
    bool many = !rig.order->terms.brief && !rig.arena.is_aliased &&
                rig.arena.operand_bytes <= rig.kit->small_bytes;

    if (!rc)
        rig.kit->set(rig.arena.pasture.at, PASTURE_BYTE, rig.arena.pasture.bytes);
    for (unsigned round = 0; !rc && round < (many ? SMALL_ROUNDS : LARGE_ROUNDS); round++)
        rc = hold_round(&rig, round);
    return rig_close(&rig, rc);
}

static int audit_once(struct rig *rig, unsigned round, double *kernel_us)
{
    double reference_us;

    rig->order->report->finding = FINDING_NONE;
    rig_fill(rig, round);
    rig_select(rig, 0, true);
    return run_alone(rig, round, kernel_us) ? rig->err->code : inspect(rig, &reference_us);
}

/* After a mismatch. One that never comes again may be the hardware's, and denies nothing. */
static int audit_again(struct rig *rig)
{
    struct check_report *report = rig->order->report;
    enum finding finding = report->finding;
    struct error first = *rig->err;
    double us;

    for (unsigned round = 2; round <= AUDIT_TRIES; round++) {
        if (audit_once(rig, round, &us))
            return rig->err->code;
    }
    report->finding = finding;
    *rig->verdict = OVD__CHILD_VERDICT__CHILD_REFUSED;
    return error_set(rig->err, ERR_LIMIT, "a mismatch did not repeat: %s", first.message);
}

int exam_audit(const struct execution *execution, const struct plan_memory *memory,
               double *kernel_us, Ovd__ChildVerdict *verdict, struct error *err)
{
    struct rig rig;
    int rc = rig_open(&rig, execution, memory, verdict, err);

    /* An odd round, as its poison and its addresses show the most. */
    if (!rc)
        rc = audit_once(&rig, 1, kernel_us);
    if (rc && rig.order->report->finding)
        rc = audit_again(&rig);
    for (int i = 0; !rc && i < OVD_MAX_OPERANDS; i++) {
        if (rig_is_output(&rig, i))
            rig_copy(&rig, i, memory->operands[i], rig.memory.operands[i]);
    }
    if (rig_close(&rig, rc))
        return error_set(err, err->code, "in an audit: %s", err->message);
    return 0;
}
