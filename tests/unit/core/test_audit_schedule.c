/* Which calls `audit: auto` checks, on a clock that the tests advance. */
#include <stdio.h>

#include "base/clock.h"
#include "daemon/dispatch/audit_schedule.h"
#include "unit.h"

#define CLASS "aaaaaaaa00000001"
#define SAME_VARIANT "aaaaaaaa00000002"
#define OTHER_VARIANT "bbbbbbbb00000001"

static struct audit_schedule schedule;
static uint64_t now_ns;

static int set_up(void **state)
{
    (void)state;
    memset(&schedule, 0, sizeof schedule);
    audit_schedule_init(&schedule);
    now_ns = 1000000 * NS_PER_MS;
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    audit_schedule_forget_variant(&schedule, CLASS);
    audit_schedule_forget_variant(&schedule, OTHER_VARIANT);
    return 0;
}

/* Makes calls of 1 ms each. Returns how many were audited. */
static unsigned call(const char *id, unsigned count, uint64_t audit_ms, enum audit_end end)
{
    unsigned audits = 0;

    for (; count; count--, now_ns += NS_PER_MS) {
        if (!audit_schedule_is_due(&schedule, id, 0, now_ns))
            continue;
        audit_schedule_record(&schedule, id, 0, end, now_ns, now_ns + audit_ms * NS_PER_MS);
        now_ns += audit_ms * NS_PER_MS;
        audits++;
    }
    return audits;
}

static void cheap_audits_sample_one_call_in_a_hundred(void **state)
{
    (void)state;
    assert_int_equal(call(CLASS, AUDIT_FIRST_CALLS, 2, AUDIT_COMPLETED), AUDIT_FIRST_CALLS);
    assert_in_range(call(CLASS, 100000, 2, AUDIT_COMPLETED), 900, 1100);
}

static void costly_samples_take_a_twentieth_of_the_time(void **state)
{
    (void)state;
    assert_int_equal(call(CLASS, AUDIT_FIRST_CALLS, 100, AUDIT_COMPLETED), AUDIT_FIRST_CALLS);
    assert_in_range(call(CLASS, 190000, 100, AUDIT_COMPLETED), 99, 103);
}

static void a_slow_audit_holds_up_only_its_own_classes_first_calls(void **state)
{
    (void)state;
    assert_int_equal(call(CLASS, 1000, AUDIT_SLOW_MS + 1, AUDIT_COMPLETED), 1);
    assert_int_equal(call(SAME_VARIANT, AUDIT_FIRST_CALLS, 2, AUDIT_COMPLETED), AUDIT_FIRST_CALLS);
    assert_true(audit_schedule_is_due(&schedule, CLASS, 1, now_ns));
}

static void only_an_audit_that_ran_its_course_is_timed(void **state)
{
    (void)state;
    assert_int_equal(call(CLASS, AUDIT_MIN_GAP_CALLS, 1, AUDIT_ABANDONED), 1);
    assert_int_equal(audit_schedule_duration_ns(&schedule, CLASS), 0);
    assert_int_equal(call(SAME_VARIANT, 1, 60000, AUDIT_TIMED_OUT), 1);
    assert_int_equal(audit_schedule_duration_ns(&schedule, SAME_VARIANT), 60000 * NS_PER_MS);
}

static void more_classes_than_fit_stay_within_the_budget(void **state)
{
    unsigned audits = 0;
    char id[32];

    (void)state;
    for (unsigned i = 0; i < 3 * AUDIT_MAX_CLASSES; i++) {
        snprintf(id, sizeof id, "aaaaaaaa%08x", i % (AUDIT_MAX_CLASSES + 1) * 2654435761U);

        unsigned audited = call(id, 1, 10, AUDIT_COMPLETED);
        audits += i >= AUDIT_MAX_CLASSES ? audited : 0;
    }
    assert_int_equal(schedule.classes.count, AUDIT_MAX_CLASSES);
    assert_in_range(audits, 150, 200);
}

static void mismatches_are_counted_by_variant_and_bring_more_audits(void **state)
{
    (void)state;
    assert_int_equal(call(CLASS, AUDIT_MIN_GAP_CALLS, 2, AUDIT_COMPLETED), AUDIT_FIRST_CALLS);
    assert_false(audit_schedule_note_mismatch(&schedule, CLASS));
    assert_int_equal(call(CLASS, AUDIT_MIN_GAP_CALLS, 2, AUDIT_COMPLETED), AUDIT_FIRST_CALLS);
    assert_false(audit_schedule_note_mismatch(&schedule, OTHER_VARIANT));
    assert_true(audit_schedule_note_mismatch(&schedule, SAME_VARIANT));
    audit_schedule_forget_variant(&schedule, CLASS);
    assert_false(audit_schedule_note_mismatch(&schedule, SAME_VARIANT));
    assert_true(audit_schedule_note_mismatch(&schedule, OTHER_VARIANT));
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(cheap_audits_sample_one_call_in_a_hundred),
        TEST(costly_samples_take_a_twentieth_of_the_time),
        TEST(a_slow_audit_holds_up_only_its_own_classes_first_calls),
        TEST(only_an_audit_that_ran_its_course_is_timed),
        TEST(more_classes_than_fit_stay_within_the_budget),
        TEST(mismatches_are_counted_by_variant_and_bring_more_audits),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
