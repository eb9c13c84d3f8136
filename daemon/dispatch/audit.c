#include "daemon/dispatch/audit.h"

#include <sys/param.h>

#include "base/log.h"
#include "base/units.h"
#include "daemon/dispatch/route.h"
#include "daemon/dispatch/trial_queue.h"

/*
 * What a class's first audit is taken to cost besides its two kernels: loading the reference and
 * the checks, and then mapping, copying and comparing the tensors.
 */
#define SETUP_MS 25
#define NS_PER_BYTE 1

/* An audit needs this multiple of its expected time, as a class's calls differ twofold in size. */
#define TIME_MARGIN 4

enum audit_kind audit_due(struct call_candidate *candidate, uid_t user, bool is_retry)
{
    struct known_call *known = candidate->known;
    const struct policy_settings *settings = known_call_match(known).settings;

    if (route_has_mismatch(candidate, user))
        return AUDIT_SHARE;
    if (settings->audit_ppm)
        return randombytes_uniform(UNITS_WHOLE_PPM) < settings->audit_ppm ? AUDIT_SHARE
                                                                          : AUDIT_NONE;
    /* A retry has lost time already, perhaps to an audit. */
    if (!settings->audit_auto || candidate->override->shipped || is_retry)
        return AUDIT_NONE;
    return audit_schedule_is_due(&known->dispatcher->audits, candidate->class_id,
                                 known->device->index, clock_now_ns())
               ? AUDIT_AUTO
               : AUDIT_NONE;
}

static uint64_t expected_ns(struct call_candidate *candidate)
{
    const Ovd__Proof *proof = trial_queue_proof(candidate);
    uint64_t last_ns =
        audit_schedule_duration_ns(&candidate->known->dispatcher->audits, candidate->class_id);

    if (last_ns)
        return last_ns;
    return SETUP_MS * NS_PER_MS + proof->bytes * NS_PER_BYTE +
           (uint64_t)((proof->kernel_us + proof->reference_us) * 1000);
}

static bool has_time(struct call_candidate *candidate, uint64_t deadline_ns)
{
    const struct known_call *known = candidate->known;
    const struct executor *executor = &known->dispatcher->executors[known->device->index];
    uint64_t watchdog_ns = clock_after_ms(executor->settings.reference_timeout_ms);

    return clock_now_ns() + TIME_MARGIN * expected_ns(candidate) < MIN(deadline_ns, watchdog_ns);
}

bool audit_begin(struct audit *audit, enum audit_kind kind, struct call_candidate *candidate,
                 uint64_t deadline_ns)
{
    if (kind == AUDIT_AUTO && !has_time(candidate, deadline_ns)) {
        candidate->known->dispatcher->counters.audits_skipped++;
        return false;
    }
    *audit = (struct audit){kind, clock_now_ns()};
    return true;
}

/* One mismatch that does not repeat may be the hardware's fault. A second points to a race. */
static void judge_mismatch(struct audit *audit, struct call_candidate *candidate,
                           const struct job_result *result)
{
    struct audit_schedule *schedule = &candidate->known->dispatcher->audits;
    bool is_stray = result->report.finding == FINDING_STRAY_WRITE;

    if (result->failure.reason) {
        audit->failure = result->failure;
    } else if (audit_schedule_note_mismatch(schedule, candidate->class_id)) {
        failure_set(&audit->failure, is_stray ? REASON_STRAY_WRITE : REASON_WRONG_RESULT,
                    "for the second time, %s", result->error.message);
        audit->failure.evidence = result->error.message;
    } else {
        log_warn("%s: %s", candidate->override->name, result->error.message);
        return;
    }
    /* If the denial is removed, the variant's first calls are audited again. */
    audit_schedule_forget_variant(schedule, candidate->class_id);
}

void audit_end(struct audit *audit, struct call_candidate *candidate,
               const struct job_result *result)
{
    struct known_call *known = candidate->known;
    struct counters *counters = &known->dispatcher->counters;
    bool mismatch = result->report.finding != FINDING_NONE;
    bool completed = mismatch || result->end == JOB_DONE;

    counters->audits += completed;
    counters->audit_mismatches += mismatch;
    counters->audits_skipped += !completed && !result->failure.reason;
    /* A hang, a fault or a call that came too late says nothing of what audits cost. */
    if (audit->kind == AUDIT_AUTO && !result->failure.reason && result->error.code != ERR_TIMEOUT) {
        enum audit_end end = completed                 ? AUDIT_COMPLETED
                             : result->failure.timeout ? AUDIT_TIMED_OUT
                                                       : AUDIT_ABANDONED;

        audit_schedule_record(&known->dispatcher->audits, candidate->class_id, known->device->index,
                              end, audit->started_ns, clock_now_ns());
    }
    if (mismatch)
        judge_mismatch(audit, candidate, result);
}
