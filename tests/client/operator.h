/* What an operator does to the fixture's daemon. In names, '*' stands for the back end. */
#pragma once

#include "tests/client/fixture.h"

/*
 * `defaults` are the policy's, such as "use: [spin.*], run: leased". Slow overrides are allowed,
 * and audits are off, so that a fault reaches the caller's own buffers.
 */
void operator_set_policy(const struct fixture *fixture, const char *defaults);

/* `key` may be NULL. A duration of 0 means that the denial never expires. */
void operator_deny(const struct fixture *fixture, const char *override, const char *key,
                   uint64_t duration_ms);
size_t operator_count_denials(const struct fixture *fixture);
void operator_remove_denials(const struct fixture *fixture);

size_t operator_count_faults(const struct fixture *fixture);
void operator_clear_faults(const struct fixture *fixture);

/* A counter from `ovctl status`. */
uint64_t operator_counter(const struct fixture *fixture, const char *name);

/* The sum of what `ovctl clients` shows for a process. */
struct operator_holdings {
    size_t classes, captured;
    uint64_t shapes, calls;
};
struct operator_holdings operator_holdings_of(const struct fixture *fixture, pid_t pid);
