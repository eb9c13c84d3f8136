/* Which of a daemon's recent shapes another policy would give to another kernel, or another route.
 */
#pragma once

#include "client/ovctl/cli.h"
#include "kernels/contract/shape.h"
#include "offline.pb-c.h"

#define HANDOVER_MAX_SHAPES 1024

struct handover_case {
    struct shape shape;
    const json_t *device, *activity;
    Ovd__PolicyQuestion question;
    char keys[SHAPE_TEXT_BYTES];
};

/* All zeros means that there is no daemon to compare with. */
struct handover {
    json_t *status, *activity;
    struct handover_case *cases;
    Ovd__PolicyQuestion **questions; /* for the other policy, one for each case */
    size_t count;
};

/* If a daemon answers quickly, lists its recent shapes, on one device of each model. */
void handover_begin(const struct cli *cli, struct handover *handover);

/* Takes the other policy's answers to the questions. The caller frees *changes. */
int handover_compare(const struct cli *cli, const struct handover *handover, const json_t *answers,
                     json_t **changes, struct error *err);

void handover_clear(struct handover *handover);

void handover_print(const json_t *changes, long long compared);
