/* One call through libovd, with each operand in a host buffer of its own. */
#pragma once

#include "client/lib/ovd.h"
#include "client/ovctl/cli.h"
#include "kernels/check/op_data.h"
#include "kernels/contract/call.h"

/* Starts as zeros. Its owner sets `call`, which must have passed call_check. */
struct job {
    struct call call;
    ovd_client *client;
    ovd_buffer *buffers[OVD_MAX_OPERANDS];
    struct op_data data;
};

/*
 * Connects and makes the buffers, unless they exceed the available memory. Outputs hold NaN, or
 * zeros if the call updates them.
 */
int job_prepare(struct job *job, const struct cli *cli, struct error *err);

int job_run(struct job *job, const struct cli *cli, struct ovd_result *result, struct error *err);
void job_clear(struct job *job);
