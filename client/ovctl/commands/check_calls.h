/* The calls that `ovctl override check` is to check, as its command line gives them. */
#pragma once

#include "client/ovctl/cli.h"
#include "kernels/contract/call.h"

struct check_calls {
    struct call *calls;
    size_t count;
    /* With --in, a memfd with the one call's tensors, at these offsets. Otherwise -1. */
    int data_fd;
    uint64_t offsets[OVD_MAX_OPERANDS];
};

/* `override` is as in `override list`. The caller clears *list, whatever the result. */
int check_calls_list(const struct cli *cli, const json_t *override, struct check_calls *list,
                     struct error *err);
void check_calls_clear(struct check_calls *list);
