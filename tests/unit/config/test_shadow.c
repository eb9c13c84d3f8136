/* Rules that can never match. */
#include <stdlib.h>

#include "base/array.h"
#include "base/text.h"
#include "daemon/policy/shadow.h"
#include "fixture.h"

static char warnings[4096];

static void collect(void *context, const char *warning)
{
    (void)context;
    text_append(warnings, sizeof warnings, "%s\n", warning);
}

static const char *warnings_of(const char *text)
{
    *warnings = '\0';
    shadow_find(fixture_parse(text), "p", collect, NULL);
    return warnings;
}

/* Of rules with these matches, whether the last is reported. NULL ends the list. */
static bool last_is_hidden(const char *const *matches)
{
    char text[2048] = "version: 1\nrules:\n", place[16];
    int line = 2;

    for (; *matches; line++)
        text_append(text, sizeof text, "- {use: auto, match: {%s}}\n", *matches++);
    snprintf(place, sizeof place, "p:%d:", line);
    return strstr(warnings_of(text), place) != NULL;
}

#define HIDDEN(...) assert_true(last_is_hidden((const char *[]){__VA_ARGS__, NULL}))
#define REACHED(...) assert_false(last_is_hidden((const char *[]){__VA_ARGS__, NULL}))

static void test_one_rule_hides_another(void **state)
{
    (void)state;
    HIDDEN("op: rms_norm", "op: rms_norm, n: 5");
    REACHED("op: rms_norm, n: 5", "op: rms_norm");
    REACHED("op: rms_norm", "n: 5");
    HIDDEN("n: {multiple_of: 64}", "n: {min: 9, multiple_of: 128}");
    REACHED("n: {multiple_of: 128}", "n: {multiple_of: 64}");
    HIDDEN("n: {min: 128, max: 256}", "n: {min: 1, max: 300, multiple_of: 128}");
    HIDDEN("align: {min: 16}", "align: {min: 9}");
    HIDDEN("backend: cuda", "arch: [sm_80, sm_90]");
    REACHED("arch: sm_90", "backend: cuda");
    REACHED("arch: sm_90", "arch: [sm_80, sm_90]");
}

static void test_several_hide_it_between_them(void **state)
{
    (void)state;
    HIDDEN("n: {max: 100}", "n: {min: 101}", "n: {multiple_of: 3}");
    REACHED("n: {max: 100}", "n: {min: 102}", "n: {min: 1}");
    HIDDEN("backend: host", "backend: cuda", "op: rms_norm");
    HIDDEN("op: rms_norm", "op: prenorm_gemm", "op: [rms_norm, prenorm_gemm]");
    HIDDEN("dtype: [f32, f16]", "dtype: bf16", "op: rms_norm");
    REACHED("dtype: [f32, f16]", "dtype: bf16", "op: grouped_gemm");
    REACHED("m: 1, n: 1", "m: 2, n: 2", "m: [1, 2], n: [1, 2]");
}

static void add_random_range(char *text, size_t size, const char *key, unsigned *seed)
{
    int step = 1 + rand_r(seed) % 3, min = step * (rand_r(seed) % 4);

    if (rand_r(seed) % 3)
        text_append(text, size, ", %s: {min: %d, max: %d, multiple_of: %d}", key, min,
                    min + rand_r(seed) % 9, step);
}

static void test_no_shape_reaches_a_rule_that_is_reported(void **state)
{
    unsigned seed = 1, reported = 0;
    struct error err;
    struct call call;

    (void)state;
    assert_int_equal(shape_example_text(op_table[0], "", &call, &err), 0);
    for (int round = 0; round < 500; round++) {
        char text[2048] = "version: 1\nrules:\n", claim[32];
        struct shape shape = shape_of(&call);

        for (int i = 0; i < 6; i++) {
            text_append(text, sizeof text, "- {name: r%d, match: {op: %s", i, shape.op->name);
            add_random_range(text, sizeof text, "m", &seed);
            add_random_range(text, sizeof text, "n", &seed);
            text_append(text, sizeof text, "}}\n");
        }
        reported += *warnings_of(text) != '\0';

        const struct policy *policy = fixture_parse(text);
        for (int i = 0; i < 400; i++) {
            shape.values[op_attr_index(shape.op, "m")] = i / 20;
            shape.values[op_attr_index(shape.op, "n")] = i % 20;
            const char *rule =
                policy_match(policy, &shape, &(struct origin){BACKEND_HOST, "x86_64"}).rule;
            snprintf(claim, sizeof claim, "'%s' can never", rule ? rule : "");
            assert_null(strstr(warnings, claim));
        }
    }
    assert_true(reported > 100);
}

static void count(void *context, const char *warning)
{
    assert_non_null(strstr(warning, "can never match"));
    ++*(size_t *)context;
}

/* Comparing each rule with each would use up the search's steps on any of these. */
static void test_many_rules_of_each_sort(void **state)
{
    static const struct {
        const char *head, *rule;
        size_t hidden;
    } SORTS[] = {
        {"", "- match: {op: rms_norm, n: 1@}\n", 0},
        {"", "- match: {m: {max: 1@}}\n", 0},
        {"", "- match: {op: rms_norm, n: [1, 2@, 9999999]}\n", 0},
        {"- match: {n: {max: 9}}\n- match: {n: {min: 10}}\n", "- match: {op: rms_norm, m: 1@}\n",
         25000},
    };
    char head[128];

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(SORTS); i++) {
        size_t hidden = 0;

        snprintf(head, sizeof head, "version: 1\nrules:\n%s", SORTS[i].head);
        char *text = fixture_repeat(head, SORTS[i].rule, 25000, "");
        shadow_find(fixture_parse(text), "p", count, &hidden);
        assert_int_equal(hidden, SORTS[i].hidden);
        free(text);
    }
}

static void test_the_first_rule_that_hides_is_named(void **state)
{
    char *text = fixture_repeat("version: 1\nrules:\n", "- match: {n: {max: 1@}}\n", 500,
                                "- match: {n: [7, 1250]}\n");

    (void)state;
    assert_string_equal(warnings_of(text), "p:503:3: warning: this rule can never match: the "
                                           "rule on line 253 takes all of its calls\n");
    free(text);
}

static void test_a_large_policy_is_searched_to_its_end(void **state)
{
    char *text = fixture_repeat("version: 1\nrules:\n", "- match: {op: rms_norm, n: 1@}\n", 10000,
                                "- match: {op: rms_norm, n: 19999}\n");

    (void)state;
    assert_string_equal(warnings_of(text), "p:10003:3: warning: this rule can never match: the "
                                           "rule on line 10002 takes all of its calls\n");
    free(text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(test_one_rule_hides_another),
        fixture_test(test_several_hide_it_between_them),
        fixture_test(test_no_shape_reaches_a_rule_that_is_reported),
        fixture_test(test_many_rules_of_each_sort),
        fixture_test(test_the_first_rule_that_hides_is_named),
        fixture_test(test_a_large_policy_is_searched_to_its_end),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
