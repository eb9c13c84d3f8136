/*
 * The rules for fault reports of wrong results, which a client's own audit has found in a leased
 * kernel. A client's word denies nothing. While the report is in force, the daemon audits each of
 * that user's calls of the class, and so denies the kernel if it is wrong. The report clears itself
 * after enough clean audits, or with time, since some calls cannot be audited.
 */
#pragma once

#include "daemon/denials/faults.h"

/* Stores a report, unless the user has one in force for that class or scope that is more than a
 * suspected hang. */
void mismatch_reports_add(struct faults *faults, Ovd__Fault fault);

/* Counts an isolated call that has passed its audit. It may clear the report. */
void mismatch_reports_count_clean_call(struct faults *faults, Ovd__Fault *fault);

/* Gives the date at which the report expires. If that has come, clears the report and gives 0. */
int64_t mismatch_reports_expire(struct faults *faults, const Ovd__Fault *fault);
