/*
 * Inside an executor: runs an override on memory of its own and checks what it did. Both calls
 * fail with CHILD_FAULT and report->finding if the override is wrong, and with CHILD_REFUSED and
 * report->no_room if it does not fit.
 */
#pragma once

#include "daemon/children/executor/check_report.h"
#include "daemon/roles/backend/backend.h"

struct check_order {
    const struct executor_backend *backend;
    const struct op_reference *reference;
    const struct ovd_plan *reference_plan;
    struct check_terms terms;
    struct check_report *report;
};

/* On generated data. It does not look at the execution's operands. */
int exam_hold(const struct execution *execution, Ovd__ChildVerdict *verdict, struct error *err);

/* Stands in for a back end's `launch`. The outputs change only if it succeeds. */
executor_launch exam_audit;
