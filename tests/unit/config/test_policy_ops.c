/* Rules over several ops. The table below takes the place of the real one. */
#include "fixture.h"

#define RULE(text) "version: 1\nrules:\n- {name: r, " text "}\n"

static const char *const NORM_DTYPES[] = {"f32", "bf16", NULL};
static const char *const GEMM_DTYPES[] = {"bf16", "f16", NULL};
static const struct op_attr NORM_ATTRS[] = {{"n"}, {"dtype", .words = NORM_DTYPES}, {"rows"}};
static const struct op_attr GEMM_ATTRS[] = {{"k"}, {"n"}, {"dtype", .words = GEMM_DTYPES}};
static const struct op NORM = {"norm", .attrs = NORM_ATTRS, .attr_count = 3};
static const struct op GEMM = {"gemm", .attrs = GEMM_ATTRS, .attr_count = 3};

const struct op *const op_table[] = {&NORM, &GEMM, NULL};

static void test_attributes_choose_the_ops(void **state)
{
    /* Both have n=8 and dtype=bf16. */
    static const struct shape NORM_SHAPE = {&NORM, {8, 1, 4}}, GEMM_SHAPE = {&GEMM, {4, 8, 0}};
    static const struct {
        const char *text;
        bool norm, gemm;
    } CASES[] = {
        {RULE("match: {n: 8}"), true, true},
        {RULE("match: {k: 4}"), false, true},
        {RULE("match: {op: norm}"), true, false},
        {RULE("match: {op: [norm, gemm], n: 8}"), true, true},
        {RULE("match: {dtype: [bf16, f16]}"), true, true},
        {RULE("match: {dtype: f16}"), false, false},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        const struct policy *policy = fixture_parse(CASES[i].text);

        assert_int_equal(
            !!policy_match(policy, &NORM_SHAPE, &(struct origin){BACKEND_HOST, ""}).rule,
            CASES[i].norm);
        assert_int_equal(
            !!policy_match(policy, &GEMM_SHAPE, &(struct origin){BACKEND_HOST, ""}).rule,
            CASES[i].gemm);
    }
}

static void test_what_an_op_cannot_meet_is_an_error(void **state)
{
    (void)state;
    fixture_install("fast", "gemm", "host", 0);
    fixture_refuse(RULE("match: {op: [norm, gemm], k: 1}"), "p:3:39: norm has no attribute 'k'");
    fixture_refuse(RULE("match: {op: [norm, gemm], dtype: f16}"), "norm takes none of these");
    fixture_refuse(RULE("match: {op: norm, dtype: f16}"), "'f16' is not one of f32, bf16");
    fixture_refuse(RULE("match: {rows: 1, k: 1}"), "no op has both 'k' and");
    fixture_refuse(RULE("match: {op: norm}, use: fast"), "'fast' implements gemm, which this rule");
    fixture_refuse(RULE("match: {rows: 1}, use: fast"), "'fast' implements gemm, which this rule");
}

static void test_candidates_implement_the_op(void **state)
{
    const struct override *found[REGISTRY_MAX_OVERRIDES];

    (void)state;
    fixture_install("a", "gemm", "host", 0);
    fixture_install("b", "norm", "host", 0);
    assert_int_equal(
        policy_candidates(&policy_builtin_settings, &fixture_registry, &NORM, BACKEND_HOST, found),
        1);
    assert_string_equal(found[0]->name, "b");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(test_attributes_choose_the_ops),
        fixture_test(test_what_an_op_cannot_meet_is_an_error),
        fixture_test(test_candidates_implement_the_op),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
