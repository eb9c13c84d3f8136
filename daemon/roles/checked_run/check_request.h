/* What a checked run needs besides the call itself. */
#pragma once

#include "daemon/children/executor/check_report.h"
#include "daemon/roles/backend/backend.h"

struct check_request {
    const struct executor_backend *backend;
    const struct op_reference *reference;
    const struct ovd_plan *reference_plan;
    struct check_options options;
    struct check_report *report; /* the run fills this in */
};
