/*
 * The rules for fault reports of hangs. A stream may stop for the job's own reasons, such as a
 * collective, so these reports end without an operator: the client withdraws one if its stream
 * moves on, and one clears itself once the kernel has run cleanly under the watchdog for long
 * enough. One that is only a suspicion also ends with time, as a job that replays graphs makes no
 * isolated calls.
 */
#pragma once

#include "daemon/denials/faults.h"

/* From the least certain to the most. */
enum hang_certainty {
    HANG_PROVISIONAL, /* suspected, by a client that is still waiting */
    HANG_SUSPECTED,
    HANG_KNOWN,
};

/* Stores a report of a hang, unless the user has one as certain for that class or scope. */
void hang_reports_add(struct faults *faults, Ovd__Fault fault, enum hang_certainty certainty);

/* Ends the provisional report of the same user, class and process as `fault`, if there is one. */
void hang_reports_withdraw(struct faults *faults, const Ovd__Fault *fault);

/* Counts isolated calls that the reported kernel has served. It may clear the report. */
void hang_reports_count_clean_calls(struct faults *faults, Ovd__Fault *fault, uint64_t calls);

/*
 * For a suspected hang, or a device that cannot run isolated calls. Gives the date at which the
 * report expires. If that has come, clears the report and gives 0.
 */
int64_t hang_reports_expire(struct faults *faults, const Ovd__Fault *fault);

/* Whether a report cleared itself so lately that another would be a repeat. `fault` may be NULL. */
bool hang_reports_is_remembered(const Ovd__Fault *fault);
