/*
 * For `policy check`: finds which of the daemon's recent shapes would get another kernel or route
 * under the policy that is being checked.
 */
#pragma once

#include "client/ovctl/cli.h"
#include "kernels/contract/shape.h"
#include "offline.pb-c.h"

#define POLICY_DIFF_MAX_SHAPES 1024

/* One shape on one device. */
struct policy_diff_case {
    struct shape shape;
    const json_t *device, *activity;
    Ovd__PolicyQuestion question;
    char keys[SHAPE_TEXT_BYTES];
};

/* All zeros means that there is no daemon to compare with. */
struct policy_diff {
    json_t *status, *activity;
    struct policy_diff_case *cases;
    Ovd__PolicyQuestion **questions; /* for the checked policy, one a case */
    size_t count;
};

/* If a daemon answers quickly, lists its recent shapes, on one device of each model. */
void policy_diff_begin(const struct cli *cli, struct policy_diff *diff);

/* `answers` are the checked policy's answers to the questions. The caller frees *changes. */
int policy_diff_compare(const struct cli *cli, const struct policy_diff *diff,
                        const json_t *answers, json_t **changes, struct error *err);

void policy_diff_clear(struct policy_diff *diff);

void policy_diff_print(const json_t *changes, long long compared);
