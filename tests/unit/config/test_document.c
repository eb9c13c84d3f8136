/* What policies and manifests share: YAML's syntax, and the limits on it. */
#include <stdlib.h>

#include "base/clock.h"
#include "daemon/yaml/document.h"
#include "fixture.h"
#include "kernels/ops/rms_norm/rms_norm.h"

static void test_errors_give_position_and_text(void **state)
{
    static const char *const CASES[][2] = {
        {"", "p:1:1: the file is empty"},
        {"# all gone\n\n", "p:1:1: the file is empty"},
        {"---\n", "p:1:1: the file is empty"},
        {"hello\n", "p:1:1: the policy: expected 'key: value' pairs, not 'hello'"},
        {"- version: 1\n", "p:1:1: the policy: expected 'key: value' pairs, not a list"},
        {"rules:\n", "p:1:1: missing key 'version'"},
        {"version:\n", "p:1:1: 'version' has no value"},
        {"version: one\n", "p:1:10: version: 'one' is not a whole number"},
        {"version: 0\n", "p:1:10: version '0' is unknown"},
        {"future: 1\nversion: 2\n", "p:2:10: version '2' is newer than this ovd: expected 1"},
        {"version: 1\nVersion: 1\n", "p:2:1: duplicate key 'Version': it is already on line 1"},
        {"version: 1\nrule:\n", "p:2:1: unknown key 'rule' in the policy: expected version, "},
        {"version: 1\n[a]: 1\n", "p:2:1: the policy: expected a word as the key, not a list"},
        {"version: 1\n---\nversion: 1\n", "p:2:1: '---' starts a second document"},
        {"version: 1\ndefaults:\n\tuse: auto\n", "in 'use: auto': indent with spaces, not tabs"},
        {"version: 1\ndefaults: {use: auto]\n", "p:2:21: did not find expected ',' or '}' in 'def"},
        {"version: 1\ndefaults: *gone\n", "p:2:11: found undefined alias in 'defaults: *gone'"},
        {"version: 1\n# caf\xe9 au lait\n", "in '# caf? au lait': save the file as UTF-8"},
        {"version: 1\ndefaults: {use: !not auto}\n", "p:2:17: '!not' is a YAML tag"},
        {"version:\302\2401\nrules:\n", "line 1 has a no-break space"},
        {"%TAG ! x\n---\nversion: 1\n", "p:1:1: '%TAG' is not supported"},
        {"version: 1\ndefaults: {use: \"auto\\0x\"}\n", "p:2:17: a NUL character follows 'auto'"},
        {"version: 1\n\"\\e[2J\\n\": 1\n", "unknown key '?[2J?'"},
        {"version: 1\ndefaults: {<<: 3}\n", "p:2:16: defaults: expected 'key: value' pairs"},
        {"version: 1\ndefaults: {<<: {}, <<: {}}\n", "p:2:20: duplicate key '<<'"},
        {"version: 1\nrules: &loop [*loop]\n", "over the limit of 16 levels of nesting"},
        {"version: 1\ndefaults: &loop {<<: *loop}\n", "over the limit of 16 levels of nesting"},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++)
        fixture_refuse(CASES[i][0], CASES[i][1]);
}

static uint64_t default_timeout_ms(const struct policy *policy)
{
    struct shape shape = {.op = &rms_norm_op};

    return policy_match(policy, &shape, &(struct origin){BACKEND_HOST, "x86_64"})
        .settings->launch_timeout_ms;
}

static void test_files_as_people_save_them(void **state)
{
    static const char *const CASES[] = {
        "version: 1\ndefaults:\n  launch_timeout: 1500ms",
        "\xef\xbb\xbfversion: 1\r\ndefaults:\r\n  launch_timeout: 1.5s  \r\n\r\n",
        "%YAML 1.1\n---\nversion: '1'\ndefaults: {launch_timeout: \"1.5 S\"}\n...\n",
        "---\n# caf\xc3\xa9\nVERSION: 1\nDefaults:\n    Launch_Timeout:\t1500ms # why\n---\n",
        "{\"version\": 1, \"defaults\": {\"launch_timeout\": \"1500ms\"}, \"rules\": null}",
        "version: 1\ndefaults: {<<: {launch_timeout: 1s}, launch_timeout: 1500ms}\n",
        "version: 1\ndefaults: {<<: [{<<: {launch_timeout: 1500ms}}, {launch_timeout: 1s}]}\n",
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++)
        assert_int_equal(default_timeout_ms(fixture_parse(CASES[i])), 1500);
}

static void test_limits_refuse_quickly(void **state)
{
    static const struct {
        const char *head, *item;
        int count;
        const char *expected;
    } CASES[] = {
        {"", "[", 1000000, "p:1:17: over the limit of 16 levels of nesting"},
        {"", "{a: ", 500000, "over the limit of 16 levels of nesting"},
        {"", "- ", 1000000, "over the limit of 16 levels of nesting"},
        {"", "-\n", DOCUMENT_MAX_NODES + 1, "over the limit of 500000 keys and values"},
        {"", "- &a@ 1\n", DOCUMENT_MAX_ANCHORS + 1, "p:1001:3: over the limit of 1000 anchors"},
        {"- &a 1\n", "- *a\n", DOCUMENT_MAX_ALIASES + 1, "over the limit of 100000 aliases"},
        {"version: ", "1", DOCUMENT_SCALAR_BYTES + 1, "over the limit of 1024 bytes for a value"},
        {"version: 1\n", "k@: 1\n", 100000, "p:2:1: unknown key 'k0'"},
        {"version: 1\n", "#", POLICY_LIMIT_BYTES, "over the limit of 4MiB"},
        {"- &a [1, 1, 1, 1, 1, 1, 1, 1]\n- &b [*a, *a, *a, *a, *a, *a, *a, *a]\n"
         "- &c [*b, *b, *b, *b, *b, *b, *b, *b]\n- &d [*c, *c, *c, *c, *c, *c, *c, *c]\n",
         "- *d\n", 50000, "keys and values, with aliases expanded"},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        char *text = fixture_repeat(CASES[i].head, CASES[i].item, CASES[i].count, "");
        uint64_t deadline = clock_after_ms(30000);

        fixture_refuse(text, CASES[i].expected);
        assert_true(clock_now_ns() < deadline);
        free(text);
    }
}

/* Any prefix may be seen while a file is being written. */
static void test_every_prefix_parses_or_gives_a_position(void **state)
{
    static const char TEXT[] =
        "version: 1\ndefaults: &d {launch_timeout: \"2s\"}\nrules:\n"
        "  - name: caf\xc3\xa9\n    <<: *d\n"
        "    match: {op: rms_norm, n: [1, {min: 8}]}\n    use: [reference]\n";

    (void)state;
    for (size_t size = 1; size < sizeof TEXT; size++) {
        char *exact = memcpy(alloc_zeroed(size, 1), TEXT, size);
        struct policy *policy = NULL;
        struct error err;

        if (policy_parse("p", exact, size, &fixture_registry, &policy, &err))
            assert_in_range(strtol(err.message + strlen("p:"), NULL, 10), 1, 8);
        policy_free(policy);
        free(exact);
    }
    assert_int_equal(policy_rule_count(fixture_parse(TEXT)), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(test_errors_give_position_and_text),
        fixture_test(test_files_as_people_save_them),
        fixture_test(test_limits_refuse_quickly),
        fixture_test(test_every_prefix_parses_or_gives_a_position),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
