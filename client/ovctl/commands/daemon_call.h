/* The call that `ovctl run` has the daemon run, with each operand in a host buffer of its own. */
#pragma once

#include "client/lib/ovd.h"
#include "client/ovctl/cli.h"
#include "kernels/check/op_data.h"
#include "kernels/contract/call.h"

/* Starts as zeros. Its owner sets `call`, which must have passed call_check. */
struct daemon_call {
    struct call call;
    ovd_client *client;
    ovd_buffer *buffers[OVD_MAX_OPERANDS];
    struct op_data data;
};

/* Fails if the call's tensors exceed the available memory. */
int daemon_call_check_memory(const struct call *call, struct error *err);

/*
 * Connects and makes the buffers. Fails if they exceed the available memory. Outputs start as NaN,
 * or as zeros if the call reads them too.
 */
int daemon_call_prepare(struct daemon_call *run, const struct cli *cli, struct error *err);

int daemon_call_run(struct daemon_call *run, const struct cli *cli, struct ovd_result *result,
                    struct error *err);
void daemon_call_clear(struct daemon_call *run);
