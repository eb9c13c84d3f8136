#include "daemon/denials/hang_reports.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/param.h>
#include <time.h>

#include "proto/frame.h"

/* What clears a first report. A job that calls seldom needs fewer calls, over some time. */
#define CLEAN_CALLS 1000
#define SLOW_CLEAN_CALLS 100
#define SLOW_CLEAN_SECONDS 5
#define EXPIRY_SECONDS 600

/* Each known repeat multiplies those, so a kernel that hangs on rare data soon stays isolated. */
#define REPEAT_FACTOR 100
#define MAX_REPEATS_COUNTED 4

/* Suspicions multiply them only once, as an innocent job may be killed any number of times. */
#define SUSPECTED_REPEAT_FACTOR 3

#define MEMORY_SECONDS ((int64_t)7 * 24 * 3600)

static uint64_t factor_of_repeats(uint32_t repeats)
{
    uint64_t factor = 1;

    for (uint32_t i = 0; i < MIN(repeats, MAX_REPEATS_COUNTED); i++)
        factor *= REPEAT_FACTOR;
    return factor;
}

static uint64_t factor_of(const Ovd__Hang *hang)
{
    return hang->clean_calls_needed / CLEAN_CALLS;
}

static enum hang_certainty certainty_of(const Ovd__Hang *hang)
{
    if (hang->provisional)
        return HANG_PROVISIONAL;
    return hang->suspected ? HANG_SUSPECTED : HANG_KNOWN;
}

bool hang_reports_is_remembered(const Ovd__Fault *fault)
{
    return fault && fault->hang && fault->hang->last_cleared > time(NULL) - MEMORY_SECONDS;
}

/* A report that takes the place of a repeat is one too. */
static bool is_repeat_of(const Ovd__Fault *earlier)
{
    return hang_reports_is_remembered(earlier) ||
           (earlier && earlier->hang && faults_is_in_force(earlier) &&
            factor_of(earlier->hang) > 1);
}

/* A process that is known to have hung has not crashed, whatever then ended it. */
static bool replaces(const Ovd__Fault *fault, const Ovd__Fault *earlier)
{
    if (!earlier || !faults_is_in_force(earlier))
        return true;
    if (earlier->hang)
        return certainty_of(fault->hang) > certainty_of(earlier->hang);
    return !earlier->mismatch && !fault->hang->provisional && earlier->pid == fault->pid;
}

void hang_reports_add(struct faults *faults, Ovd__Fault fault, enum hang_certainty certainty)
{
    Ovd__Fault *earlier = faults_find_earlier(faults, &fault);
    Ovd__Hang hang = OVD__HANG__INIT;
    uint64_t factor = 1;

    hang.provisional = certainty == HANG_PROVISIONAL;
    hang.suspected = certainty != HANG_KNOWN;
    if (is_repeat_of(earlier)) {
        hang.repeats = earlier->hang->repeats + !hang.suspected;
        /* A provisional report carries the earlier one's date, in case it is withdrawn. */
        hang.last_cleared = hang.provisional ? earlier->hang->last_cleared : 0;
        factor = hang.suspected ? SUSPECTED_REPEAT_FACTOR : factor_of_repeats(hang.repeats);
    }
    hang.clean_calls_needed = CLEAN_CALLS * factor;
    fault.hang = &hang;
    if (replaces(&fault, earlier))
        faults_add(faults, fault, earlier);
    frame_free(earlier);
}

/* A provisional report leaves behind only what it replaced. */
static void end(struct faults *faults, const Ovd__Fault *fault, const char *how)
{
    Ovd__Fault kept = *fault;
    Ovd__Hang hang = *fault->hang;

    if (!hang.provisional)
        hang.last_cleared = time(NULL);
    hang.provisional = false;
    kept.hang = &hang;
    faults_end(faults, fault, hang.last_cleared ? &kept : NULL, how);
}

void hang_reports_withdraw(struct faults *faults, const Ovd__Fault *fault)
{
    Ovd__Fault *earlier = faults_find_earlier(faults, fault);

    if (earlier && earlier->hang && earlier->hang->provisional && earlier->pid == fault->pid)
        end(faults, earlier, "withdrawn: it was no hang, as the stream has moved on");
    frame_free(earlier);
}

int64_t hang_reports_expire(struct faults *faults, const Ovd__Fault *fault)
{
    int64_t expires = fault->created + (int64_t)(EXPIRY_SECONDS * factor_of(fault->hang));

    if (time(NULL) < expires)
        return expires;
    end(faults, fault,
        fault->hang->suspected
            ? "cleared: the hang was only suspected, and its time is up"
            : "cleared: the hang was long ago, and this GPU runs no isolated calls");
    return 0;
}

void hang_reports_count_clean_calls(struct faults *faults, Ovd__Fault *fault, uint64_t calls)
{
    Ovd__Hang *hang = fault->hang;
    uint64_t factor = factor_of(hang);
    int64_t now = time(NULL);
    char how[80];

    if (!hang->clean_calls)
        hang->first_clean_call = now;
    hang->clean_calls += MIN(calls, hang->clean_calls_needed);

    bool has_lasted = now - (int64_t)(SLOW_CLEAN_SECONDS * factor) >= hang->first_clean_call;
    if (hang->clean_calls < (has_lasted ? SLOW_CLEAN_CALLS * factor : hang->clean_calls_needed)) {
        store_put(faults->store, fault->id, &fault->base, false);
        return;
    }
    snprintf(how, sizeof how, "cleared: no hang in %" PRIu64 " isolated calls", hang->clean_calls);
    end(faults, fault, how);
}
