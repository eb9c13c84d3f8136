#include <stdio.h>

#include "daemon/dispatch/choose.h"
#include "unit.h"

static const char LETTERS[] = {
    [CANDIDATE_PREPARING] = 'p', [CANDIDATE_UNSUPPORTED] = 'u', [CANDIDATE_DENIED] = 'd',
    [CANDIDATE_NEW] = 'n',       [CANDIDATE_COMPILING] = 'c',   [CANDIDATE_STALLED] = 's',
    [CANDIDATE_BLOCKED] = 'b',   [CANDIDATE_UNTRIED] = 'y',     [CANDIDATE_ON_TRIAL] = 't',
    [CANDIDATE_UNWANTED] = 'w',  [CANDIDATE_READY] = 'r',       0,
};

static const struct {
    const char *candidates;
    struct choice choice; /* serves, reason, passed_over, prepare, advance */
} CASES[] = {
    {"", {-1, "unsupported", -1, -1, -1}},    {"uu", {-1, "unsupported", 0, -1, -1}},
    {"bn", {-1, "pending", 0, -1, 1}},        {"ur", {1, NULL, -1, -1, -1}},
    {"rnp", {0, NULL, -1, -1, -1}},           {"udr", {2, "launch_fault", 1, -1, -1}},
    {"dn", {-1, "launch_fault", 0, -1, 1}},   {"nn", {-1, "pending", 0, -1, 0}},
    {"cr", {1, "pending", 0, -1, 0}},         {"cp", {-1, "pending", 0, 1, 0}},
    {"pn", {-1, "pending", 0, 0, -1}},        {"yn", {-1, "pending", 0, -1, 0}},
    {"tr", {1, "pending", 0, -1, 0}},         {"dt", {-1, "launch_fault", 0, -1, 1}},
    {"sn", {-1, "pending", 0, -1, 1}},        {"uwr", {-1, "unwanted", 1, -1, -1}},
    {"wnp", {-1, "unwanted", 0, -1, -1}},     {"nwr", {-1, "pending", 0, -1, 0}},
    {"dwn", {-1, "launch_fault", 0, -1, -1}}, {"rw", {0, NULL, -1, -1, -1}},
};

static const char *describe(const char *letters, struct choice choice, char out[96])
{
    snprintf(out, 96, "%s: serves %d, because %s of %d; prepare %d, advance %d", letters,
             choice.serves, choice.reason ? choice.reason : "nothing", choice.passed_over,
             choice.prepare, choice.advance);
    return out;
}

static void test_choices(void **state)
{
    struct candidate_status candidates[4];
    char got[96], expected[96];

    (void)state;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        const char *letters = CASES[i].candidates;
        for (size_t j = 0; letters[j]; j++)
            candidates[j] =
                (struct candidate_status){strchr(LETTERS, letters[j]) - LETTERS, "launch_fault"};
        assert_string_equal(describe(letters, choose(candidates, strlen(letters), false), got),
                            describe(letters, CASES[i].choice, expected));
    }
    assert_string_equal(choose(NULL, 0, true).reason, "policy");
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_choices)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
