#include <stdlib.h>

#include "base/clock.h"
#include "base/text.h"
#include "fixture.h"
#include "kernels/ops/rms_norm/rms_norm.h"

#define RULES "version: 1\nrules:\n"

extern const char allowlist_policy[], development_policy[], rollout_policy[], serving_policy[];

static void install_overrides(void)
{
    fixture_install("rms_norm.host", "rms_norm", "host", 100);
    fixture_install("rms_norm.cuda", "rms_norm", "cuda", 100);
    fixture_install("slow", "rms_norm", "host", 0);
}

/* `key` changes one attribute of the default shape. */
static struct policy_match match(const struct policy *policy, const char *key, const char *arch)
{
    char *keys[] = {(char *)key};
    struct error err;
    struct call call;

    assert_int_equal(shape_example(&rms_norm_op, keys, 1, &call, &err), 0);

    struct shape shape = shape_of(&call);
    return policy_match(policy, &shape,
                        &(struct origin){strstr(arch, "sm_") ? BACKEND_CUDA : BACKEND_HOST, arch});
}

static const char *candidates(const struct policy_settings *settings, enum backend backend)
{
    static char names[256];
    const struct override *found[REGISTRY_MAX_OVERRIDES];
    size_t count = policy_candidates(settings, &fixture_registry, &rms_norm_op, backend, found);

    *names = '\0';
    for (size_t i = 0; i < count; i++)
        text_append(names, sizeof names, "%s%s", i ? " " : "", found[i]->name);
    return names;
}

static void test_silence_and_the_shipped_policy_mean_the_builtin_settings(void **state)
{
    const char *texts[] = {policy_shipped_text, "version: 1", "version: 1\ndefaults:\nrules:\n",
                           "version: 1\ndefaults: {}\nrules: []\n"};
    const struct policy_settings *builtin = &policy_builtin_settings;

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(texts); i++) {
        const struct policy *policy = fixture_parse(texts[i]);
        struct policy_match found = match(policy, "n=8", "sm_90");

        assert_int_equal(policy_rule_count(policy), 0);
        assert_null(found.rule);
        assert_int_equal(found.settings->compile_timeout_ms, builtin->compile_timeout_ms);
        assert_int_equal(found.settings->compile_memory_bytes, builtin->compile_memory_bytes);
        assert_int_equal(found.settings->launch_timeout_ms, builtin->launch_timeout_ms);
        assert_int_equal(found.settings->trial_memory_bytes, builtin->trial_memory_bytes);
        assert_int_equal(found.settings->max_local_bytes, 0);
        assert_int_equal(found.settings->audit_ppm, 0);
        assert_true(found.settings->audit_auto);
        assert_false(found.settings->allow_ptx || found.settings->allow_nondeterministic ||
                     found.settings->allow_slower);
        assert_int_equal(found.settings->first_call, builtin->first_call);
        assert_int_equal(found.settings->run, RUN_AUTO);
        assert_int_equal(found.settings->use_auto, builtin->use_auto);
    }
}

static void test_examples(void **state)
{
    (void)state;
    install_overrides();

    const struct policy *policy = fixture_parse(allowlist_policy);
    assert_string_equal(candidates(match(policy, "n=4096", "sm_90").settings, BACKEND_CUDA),
                        "rms_norm.cuda");
    assert_string_equal(candidates(match(policy, "n=4096", "sm_80").settings, BACKEND_CUDA), "");
    assert_string_equal(match(fixture_parse(serving_policy), "m=16384", "sm_90").rule, "prefill");
    assert_string_equal(match(fixture_parse(development_policy), "m=1", "aarch64").rule, "cpu");
    assert_int_equal(match(fixture_parse(rollout_policy), "m=1", "sm_90").settings->audit_ppm,
                     1000000);
}

static void test_matching(void **state)
{
    static const struct {
        const char *match, *key, *arch;
        bool expected;
    } CASES[] = {
        {"", "n=1", "sm_90", true},
        {"n: 4_096", "n=4096", "sm_90", true},
        {"n: '4096'", "n=4097", "sm_90", false},
        {"m: 0", "m=0", "sm_90", true},
        {"m: 100", "m=100", "sm_90", true},
        {"m: 128", "m=100", "sm_90", false},
        {"n: {min: 8, max: 16}", "n=7", "sm_90", false},
        {"n: {min: 8, max: 16}", "n=8", "sm_90", true},
        {"n: {min: 8, max: 16}", "n=16", "sm_90", true},
        {"n: {min: 8, max: 16}", "n=17", "sm_90", false},
        {"n: {min: 4294967297}", "n=4294967297", "sm_90", true},
        {"n: {min: 4294967297}", "n=4096", "sm_90", false},
        {"n: {min: 100, multiple_of: 128}", "n=256", "sm_90", true},
        {"n: {min: 100, multiple_of: 128}", "n=228", "sm_90", false},
        {"n: [1, 2, {min: 9}]", "n=2", "sm_90", true},
        {"n: [1, 2, {min: 9}]", "n=3", "sm_90", false},
        {"n: [1, 2, {min: 9}]", "n=10", "sm_90", true},
        {"n: 4096, m: 2", "m=3", "sm_90", false},
        {"OP: RMS_NORM, DType: [F16, torch.bfloat16]", "dtype=bf16", "sm_90", true},
        {"dtype: [float16, bfloat16]", "dtype=f32", "sm_90", false},
        {"weight: none", "weight=none", "sm_90", true},
        {"rstd: false", "rstd=no", "sm_90", true},
        {"layout: sliced", "layout=strided", "sm_90", false},
        {"align: {max: 8}", "align=4", "sm_90", true},
        {"backend: Host", "n=1", "sm_90", false},
        {"backend: [host, cuda]", "n=1", "sm_90", true},
        {"arch: SM_90", "n=1", "sm_90", true},
        {"arch: sm_90", "n=1", "sm_100", false},
        {"arch: [sm_90, x86_64]", "n=1", "x86_64", true},
        {"arch: x86_64", "n=1", "aarch64", false},
        {"arch: x86_64", "n=1", "mips", false},
        {"backend: host", "n=1", "mips", true},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        char *text = alloc_format(RULES "- {name: r, match: {%s}}", CASES[i].match);
        bool matched = match(fixture_parse(text), CASES[i].key, CASES[i].arch).rule != NULL;

        if (matched != CASES[i].expected)
            fail_msg("{%s} on %s, %s", CASES[i].match, CASES[i].key, CASES[i].arch);
        free(text);
    }
}

static void test_first_match_wins_and_inherits_from_later_defaults(void **state)
{
    (void)state;
    install_overrides();

    const struct policy *policy =
        fixture_parse("rules:\n"
                      "- &a {name: a, match: {n: 1}, launch_timeout: 5ms, compile_memory: 1GiB}\n"
                      "- {<<: *a, name: b, match: {n: [1, 2]}, use: auto}\n"
                      "- {first_call: reference}\n"
                      "defaults: {compile_timeout: 1m, first_call: WAIT, use: slow}\n"
                      "version: 1\n");
    struct policy_match found = match(policy, "n=1", "x86_64");
    assert_string_equal(found.rule, "a");
    assert_int_equal(found.settings->compile_memory_bytes, 1 << 30);
    assert_int_equal(found.settings->compile_timeout_ms, 60000);
    assert_int_equal(found.settings->first_call, FIRST_CALL_WAIT);
    assert_string_equal(candidates(found.settings, BACKEND_HOST), "slow");

    found = match(policy, "n=2", "x86_64");
    assert_string_equal(found.rule, "b");
    assert_int_equal(found.settings->launch_timeout_ms, 5);
    assert_string_equal(candidates(found.settings, BACKEND_HOST), "rms_norm.host slow");

    found = match(policy, "n=3", "x86_64");
    assert_null(found.rule);
    assert_int_equal(found.settings->launch_timeout_ms, 2000);
    assert_int_equal(found.settings->first_call, FIRST_CALL_REFERENCE);
}

static const struct policy_settings *settings_of(const char *rule)
{
    char *text = alloc_format(RULES "- %s", rule);
    const struct policy *policy = fixture_parse(text);

    free(text);
    return match(policy, "n=8", "sm_90").settings;
}

static void test_quantities_of_trials_and_audits(void **state)
{
    (void)state;
    assert_int_equal(settings_of("trial_memory: 1.5GiB")->trial_memory_bytes, 3 << 29);
    assert_int_equal(settings_of("max_local_bytes: 1_024")->max_local_bytes, 1024);
    assert_int_equal(settings_of("max_local_bytes: 2 KiB")->max_local_bytes, 2048);
    assert_int_equal(settings_of("max_local_bytes: 0B")->max_local_bytes, 0);
    assert_int_equal(settings_of("audit: 100%")->audit_ppm, 1000000);
    assert_int_equal(settings_of("audit: '0.57 %'")->audit_ppm, 5700);
    assert_int_equal(settings_of("audit: 0.0001%")->audit_ppm, 1);
    assert_int_equal(settings_of("audit: 0")->audit_ppm, 0);
    assert_false(settings_of("audit: 0%")->audit_auto || settings_of("audit: 1%")->audit_auto);

    const struct policy *policy = fixture_parse(RULES "- audit: Auto\ndefaults: {audit: 1%}\n");
    assert_true(match(policy, "n=8", "sm_90").settings->audit_auto);
    assert_int_equal(match(policy, "n=8", "sm_90").settings->audit_ppm, 0);
}

static void test_a_rule_can_take_back_what_the_defaults_allow(void **state)
{
    const struct policy *policy =
        fixture_parse(RULES "- {match: {n: 1}, allow_ptx: false, audit: 0%}\n"
                            "- {match: {n: 2}, allow_nondeterministic: No, max_local_bytes: 0}\n"
                            "- {match: {n: 3}, allow_slower: off}\n"
                            "defaults: {allow_ptx: True, allow_nondeterministic: yes,\n"
                            "           allow_slower: on, audit: 1%, max_local_bytes: 64}\n");

    (void)state;
    for (int n = 1; n <= 4; n++) {
        char key[] = {'n', '=', (char)('0' + n), '\0'};
        const struct policy_settings *settings = match(policy, key, "sm_90").settings;

        assert_int_equal(settings->allow_ptx, n != 1);
        assert_int_equal(settings->audit_ppm, n == 1 ? 0 : 10000);
        assert_int_equal(settings->allow_nondeterministic, n != 2);
        assert_int_equal(settings->max_local_bytes, n == 2 ? 0 : 64);
        assert_int_equal(settings->allow_slower, n != 3);
    }
}

static void test_run(void **state)
{
    static const struct {
        const char *rule;
        bool shipped_is_leased, other_is_leased;
    } CASES[] = {
        {"run: auto", true, false},
        {"run: Isolated", false, false},
        {"run: LEASED", true, true},
        {"{run: leased, audit: 0%}", true, true},
        {"{run: leased, audit: auto}", true, true},
        {"{run: leased, audit: 0.0001%}", false, false},
        {"audit: 1%", false, false},
    };
    const struct override shipped = {.shipped = true}, other = {.shipped = false};

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        const struct policy_settings *settings = settings_of(CASES[i].rule);

        assert_int_equal(!policy_why_isolated(settings, &shipped), CASES[i].shipped_is_leased);
        assert_int_equal(!policy_why_isolated(settings, &other), CASES[i].other_is_leased);
    }

    const struct policy *policy = fixture_parse(RULES "- {match: {n: 1}, run: auto}\n"
                                                      "- {match: {n: 2}}\n"
                                                      "defaults: {run: isolated}\n");
    assert_int_equal(match(policy, "n=1", "sm_90").settings->run, RUN_AUTO);
    assert_int_equal(match(policy, "n=2", "sm_90").settings->run, RUN_ISOLATED);
}

static void test_use(void **state)
{
    static const char *const CASES[][2] = {
        {"Auto", "rms_norm.host slow"},
        {"[auto]", "rms_norm.host slow"},
        {"REFERENCE", ""},
        {"[reference]", ""},
        {"rms_norm.cuda", ""},
        {"[slow, reference]", "slow"},
        {"[slow, rms_norm.cuda, rms_norm.host]", "slow rms_norm.host"},
    };

    (void)state;
    install_overrides();
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        char *text = alloc_format(RULES "- use: %s", CASES[i][0]);
        struct policy_match found = match(fixture_parse(text), "n=8", "x86_64");

        assert_string_equal(candidates(found.settings, BACKEND_HOST), CASES[i][1]);
        free(text);
    }
}

static void test_bad_rules(void **state)
{
    static const char *const CASES[][2] = {
        {"", "p:3:2: this rule has no 'match' and no setting"},
        {"name: a", "p:3:3: this rule has no 'match' and no setting"},
        {"reference", "p:3:3: a rule: expected 'key: value' pairs, not 'reference'"},
        {"mach: {}", "p:3:3: unknown key 'mach' in a rule: expected name, match, compile_timeout"},
        {"match:", "p:3:3: 'match' has no value"},
        {"match: rms_norm", "p:3:10: match: expected 'key: value' pairs, not 'rms_norm'"},
        {"match: {dtpye: f32}", "p:3:11: unknown key 'dtpye' in match: expected op, backend, "},
        {"match: {n: 1, N: 2}", "p:3:17: duplicate key 'N'"},
        {"match: {op: rmsnorm}", "p:3:15: unknown op 'rmsnorm': expected grouped_gemm, "},
        {"match: {op: []}", "p:3:15: op: '[]' is an empty list"},
        {"match: {backend: gpu}", "p:3:20: backend: 'gpu' is not one of host, cuda"},
        {"match: {arch: sm90}", "p:3:17: unknown arch 'sm90'"},
        {"match: {arch: sm_9}", "unknown arch 'sm_9'"},
        {"match: {arch: sm_090}", "unknown arch 'sm_090'"},
        {"match: {arch: sm_90a}", "unknown arch 'sm_90a'"},
        {"match: {arch: {min: sm_90}}", "p:3:17: arch: expected a single value, not a mapping"},
        {"match: {arch: sm_90, backend: host}", "p:3:17: arch 'sm_90' can never match"},
        {"match: {dtype: [f32, bf61]}", "p:3:24: dtype: 'bf61' is not one of f32, f16, bf16"},
        {"match: {dtype: {min: 1}}", "p:3:18: 'dtype' is not a number"},
        {"match: {n: }", "p:3:11: 'n' has no value"},
        {"match: {n: []}", "p:3:14: n: '[]' is an empty list"},
        {"match: {n: [[1]]}", "p:3:15: n: expected a single value, not a list"},
        {"match: {n: {}}", "p:3:14: n: '{}' is empty"},
        {"match: {n: -1}", "p:3:14: n: '-1' is not a whole number"},
        {"match: {n: 99999999999999999999}", "is too large"},
        {"match: {n: {min: 1e6}}", "p:3:20: min: '1e6' is not a whole number"},
        {"match: {n: {min: 1,048,576}}", "p:3:22: unknown key '048' in n"},
        {"match: {n: [1,048,576]}", "p:3:17: n: '048' starts with a zero"},
        {"match: {n: {minimum: 1}}", "unknown key 'minimum' in n: expected min, max, multiple_of"},
        {"match: {n: {min: 9, max: 8}}", "p:3:14: n: '{min: 9, max: 8}' can never match"},
        {"match: {n: {min: 1, max: 7, multiple_of: 8}}", "no multiple is in that range"},
        {"match: {n: {multiple_of: 0}}", "p:3:28: multiple_of: '0' is not valid"},
        {"match: {align: 3}", "p:3:18: align: '3' is not a power of two"},
        {"match: {align: {min: 32}}", "no alignment is in that range"},
        {"launch_timeout: 2", "p:3:19: launch_timeout: '2' is not a duration"},
        {"compile_timeout: 0s", "p:3:20: compile_timeout: '0s' is out of range"},
        {"compile_memory: lots", "p:3:19: compile_memory: 'lots' is not a size"},
        {"trial_memory: 4", "p:3:17: trial_memory: '4' is not a size"},
        {"max_local_bytes: -1", "p:3:20: max_local_bytes: '-1' is not a whole number"},
        {"max_local_bytes: some", "p:3:20: max_local_bytes: 'some' is not a size"},
        {"audit: 1", "p:3:10: audit: '1' is not a percentage"},
        {"audit: yes", "such as 1% or 0.5%; or write auto"},
        {"audit: 0.01", "'0.01' is not a percentage"},
        {"audit: 0,5%", "'0,5%' is not a percentage"},
        {"audit: -1%", "'-1%' is not a percentage"},
        {"audit: 101%", "'101%' is out of range"},
        {"audit: 0.00001%", "'0.00001%' is out of range"},
        {"allow_ptx: 1", "p:3:14: allow_ptx: '1' is not one of no, yes, false, true"},
        {"allow_slower:", "p:3:3: 'allow_slower' has no value"},
        {"first_call: block", "p:3:15: first_call: 'block' is not one of auto, reference, wait"},
        {"run: inline", "p:3:8: run: 'inline' is not one of auto, isolated, leased"},
        {"use:", "p:3:3: 'use' has no value"},
        {"use: []", "p:3:8: use: '[]' is an empty list"},
        {"use: slo", "p:3:8: use: unknown override 'slo': expected auto, reference, rms_norm.cuda"},
        {"use: [reference, slow]", "p:3:20: use: 'slow' is never tried"},
        {"use: [slow, auto]", "p:3:15: use: 'auto' cannot be part of a list"},
        {"use: [slow, slow]", "p:3:15: use: 'slow' is listed twice"},
        {"{use: slow, match: {arch: sm_90}}", "p:3:9: use: 'slow' is for the host back end"},
        {"{use: slow, match: {backend: cuda}}", "p:3:9: use: 'slow' is for the host back end"},
        {"{name: \"a\\nb\", use: auto}", "p:3:10: name: 'a?b' is not valid"},
        {"{name: a123456789012345678901234567890123456789012345678901234567890123, use: auto}",
         "up to 63 bytes"},
        {"{name: a, use: auto}\n- {name: a, use: auto}",
         "p:4:10: duplicate rule name 'a': it is already on line 3"},
    };

    (void)state;
    install_overrides();
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        char *text = alloc_format(RULES "- %s\n", CASES[i][0]);
        fixture_refuse(text, CASES[i][1]);
        free(text);
    }
    fixture_refuse(RULES "  use: auto\n", "p:3:3: rules: expected a list");
    fixture_refuse("version: 1\ndefaults: {name: a}\n", "p:2:12: unknown key 'name' in defaults");
}

static void test_unknown_override_mentions_a_skipped_folder(void **state)
{
    struct error err;

    (void)state;
    fixture_write_override("mine", "name: mine\n");
    assert_int_equal(registry_add(&fixture_registry, "mine", false, &err), 0);
    fixture_refuse(RULES "- use: mine\n", "/mine/override.yaml:1:1: missing key 'op'");
}

static void test_many_rules(void **state)
{
    char *text = fixture_repeat(RULES,
                                "- {name: r@, use: [slow, reference], launch_timeout: 1s,\n"
                                "   match: {op: rms_norm, n: {min: @, max: @}, dtype: bf16}}\n",
                                10000, "");

    (void)state;
    install_overrides();

    uint64_t deadline = clock_after_ms(30000);
    const struct policy *policy = fixture_parse(text);
    assert_true(clock_now_ns() < deadline);
    assert_int_equal(policy_rule_count(policy), 10000);
    assert_string_equal(match(policy, "n=9999", "x86_64").rule, "r9999");
    free(text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(test_silence_and_the_shipped_policy_mean_the_builtin_settings),
        fixture_test(test_examples),
        fixture_test(test_matching),
        fixture_test(test_first_match_wins_and_inherits_from_later_defaults),
        fixture_test(test_quantities_of_trials_and_audits),
        fixture_test(test_a_rule_can_take_back_what_the_defaults_allow),
        fixture_test(test_run),
        fixture_test(test_use),
        fixture_test(test_bad_rules),
        fixture_test(test_unknown_override_mentions_a_skipped_folder),
        fixture_test(test_many_rules),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
