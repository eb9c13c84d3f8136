/* Scratch folders, overrides and policies for the configuration tests. */
#pragma once

#include "base/alloc.h"
#include "base/array.h"
#include "base/file.h"
#include "daemon/policy/policy.h"
#include "unit.h"

/* The test runs in an empty current folder, and starts with an empty registry. */
#define fixture_test(test) cmocka_unit_test_setup_teardown(test, fixture_enter, fixture_leave)
int fixture_enter(void **state);
int fixture_leave(void **state);

extern struct registry fixture_registry;

/* Writes in place, making any folders on the way. */
void fixture_write(const char *path, const char *text);

/* Writes an override with empty sources. `keys` follow `version` and `source` in its manifest. */
void fixture_write_override(const char *folder, const char *keys);

/* Adds an override to fixture_registry. */
void fixture_install(const char *name, const char *op, const char *backend, int priority);

/* `head`, `count` times `item` with each '@' as its number, then `tail`. The caller frees it. */
char *fixture_repeat(const char *head, const char *item, int count, const char *tail);

/* Asserts that the policy is valid. It lasts until the next call, or the end of the test. */
const struct policy *fixture_parse(const char *text);

/* Asserts that the policy, as the file "p", is refused with a message that has `expected`. */
void fixture_refuse(const char *text, const char *expected);
