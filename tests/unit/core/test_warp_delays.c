/* Where delays are put into PTX. */
#include <stdlib.h>

#include "daemon/roles/compiler/warp_delays.h"
#include "unit.h"

/* `marked` is PTX with a '$' wherever a delay must go. */
static void assert_delays(const char *marked)
{
    char plain[256] = "", *edited, *at;

    for (size_t from = 0, to = 0; marked[from]; from++) {
        if (marked[from] != '$')
            plain[to++] = marked[from];
    }
    at = edited = warp_delays_insert(plain);
    for (; *marked; marked++) {
        if (*marked == '$') {
            assert_memory_equal(at, "\n{", 2);
            at = strstr(at, "}\n") + 2;
        } else {
            assert_int_equal(*at++, *marked);
        }
    }
    assert_string_equal(at, "");
    free(edited);
}

static void test_a_kernel_starts_with_a_delay(void **state)
{
    (void)state;
    assert_delays(".visible .entry k(\n.param .u64 p\n)\n.maxntid 128\n{$\n{ ret; }\n}");
    assert_delays(".func f()\n{\nret;\n}");
}

static void test_each_wait_is_followed_by_one(void **state)
{
    (void)state;
    assert_delays("\tbar.sync \t0;$\n@%p1 barrier.sync.aligned 1, 128;$ret;");
    assert_delays("{W:mbarrier.try_wait.parity.shared::cta.b64 p, [a], 0;$ @!p bra W;}");
}

static void test_comments_and_names_are_no_barriers(void **state)
{
    (void)state;
    assert_delays("// bar.sync and .entry\n.shared .b8 foobar.sync[4] = {0};mbarrier.init [a], 1;");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_kernel_starts_with_a_delay),
        cmocka_unit_test(test_each_wait_is_followed_by_one),
        cmocka_unit_test(test_comments_and_names_are_no_barriers),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
