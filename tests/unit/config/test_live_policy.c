/* Policies here are told apart by their number of rules. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/policy/live_policy.h"
#include "fixture.h"

#define DEADLINE_MS 10000
#define QUIET_MS 300 /* longer than it takes a closed file to be read */
#define RULE "- use: reference\n"

#define live_test(test) cmocka_unit_test_setup_teardown(test, enter, leave)
#define run_until(condition)                                               \
    for (uint64_t end = clock_after_ms(DEADLINE_MS); !(condition); turn()) \
    assert_true(clock_now_ns() < end)

static const struct registry_folders FOLDERS = {"shipped", (char *[]){"mine"}, 1};
static uv_loop_t loop;
static struct live_policy *live;
static const struct live_policy_state *now;
static atomic_int reads;
static bool no_inotify;

int __real_inotify_init1(int flags);
int __wrap_inotify_init1(int flags);
__typeof__(file_read) __real_file_read, __wrap_file_read;

int __wrap_inotify_init1(int flags)
{
    errno = EMFILE;
    return no_inotify ? -1 : __real_inotify_init1(flags);
}

int __wrap_file_read(const char *path, size_t limit, char **data, size_t *size, struct error *err)
{
    int rc = __real_file_read(path, limit, data, size, err);

    reads++;
    return rc;
}

static int enter(void **state)
{
    live = NULL;
    no_inotify = false;
    return uv_loop_init(&loop) || fixture_enter(state) || mkdir("shipped", 0700) ||
           mkdir("mine", 0700);
}

static int leave(void **state)
{
    live_policy_close(live);
    uv_run(&loop, UV_RUN_DEFAULT);
    return uv_loop_close(&loop) || fixture_leave(state);
}

static bool has_events(int wait_ms)
{
    return poll(&(struct pollfd){uv_backend_fd(&loop), POLLIN}, 1, wait_ms) > 0;
}

static void turn(void)
{
    has_events(5);
    uv_run(&loop, UV_RUN_NOWAIT);
}

static void run_quietly(void)
{
    for (uint64_t end = clock_after_ms(QUIET_MS); clock_now_ns() < end;)
        turn();
}

static void save(const char *path, int rules)
{
    char *text = fixture_repeat("version: 1\nrules:\n", RULE, rules, "");

    fixture_write(path, text);
    free(text);
}

static void relink(const char *target, const char *path)
{
    assert_int_equal(symlink(target, "new-link"), 0);
    assert_int_equal(rename("new-link", path), 0);
}

static void start(const char *path, bool required)
{
    struct error err;

    if (live_policy_open(&loop, path, required, &FOLDERS, &live, &err))
        fail_msg("%s", err.message);
    now = live_policy_state(live);
}

static void expect_rules(size_t rules)
{
    run_until(policy_rule_count(now->policy) == rules && !now->error);
}

static void expect_error(const char *part)
{
    run_until(now->error && strstr(now->error, part));
}

static void count_call(void *calls)
{
    ++*(int *)calls;
}

static void test_a_bad_file_fails_the_start(void **state)
{
    struct error err;

    (void)state;
    assert_int_equal(live_policy_open(&loop, "p", true, &FOLDERS, &live, &err), ERR_NOT_FOUND);
    fixture_write("p", "version: 1\nrule:\n");
    assert_int_equal(live_policy_open(&loop, "p", false, &FOLDERS, &live, &err), ERR_INVALID);
    assert_contains(err.message, "/p:2:1: unknown key 'rule'");
    assert_null(live);
}

static void test_ways_of_saving(void **state)
{
    (void)state;
    save("etc/p", 1);
    start("./etc/../etc//p", true);
    assert_int_equal(*now->path, '/');
    assert_true(now->loaded > 0);

    uint64_t serial = now->serial;
    save("etc/p", 2);
    expect_rules(2);
    assert_int_not_equal(now->serial, serial);
    for (int rules = 3; rules < 5; rules++) {
        save("etc/p.tmp", rules);
        assert_int_equal(rename("etc/p.tmp", "etc/p"), 0);
        expect_rules((size_t)rules);
    }
    assert_int_equal(rename("etc/p", "etc/p~"), 0);
    save("etc/p", 5);
    expect_rules(5);
    assert_int_equal(link("etc/p", "hard-link"), 0);
    save("hard-link", 6);
    expect_rules(6);
}

static void test_bad_saves_keep_the_old_policy(void **state)
{
    (void)state;
    save("p", 1);
    start("p", true);

    struct live_policy_state before = *now;
    fixture_write("p", "version: 1\nrules: [{use: typo}]\n");
    expect_error("/p:2:15: use: unknown override 'typo'");
    fixture_write("p", "");
    expect_error("the file is empty");
    assert_int_equal(unlink("p"), 0);
    expect_error("No such file");
    assert_int_equal(mkfifo("p", 0600), 0);
    expect_error("not a regular file");
    assert_int_equal(unlink("p"), 0);
    relink("p", "p");
    expect_error("Too many levels of symbolic links");
    assert_int_equal(unlink("p"), 0);
    save("p", 1);
    expect_rules(1);
    assert_ptr_equal(now->policy, before.policy);
    assert_int_equal(now->serial, before.serial);
}

static void test_half_a_file_waits_for_its_writer(void **state)
{
    (void)state;
    save("p", 2);
    start("p", true);

    FILE *file = fopen("p", "we");
    fputs("version: 1\nrules:\n" RULE, file);
    fflush(file);
    run_quietly();
    assert_int_equal(policy_rule_count(now->policy), 2);
    fputs(RULE RULE, file);
    fflush(file);
    expect_rules(3);
    fclose(file);
}

static void test_config_map(void **state)
{
    (void)state;
    save("map/..1/p", 1);
    relink("..1", "map/..data");
    relink("..data/p", "map/p");
    start("map/p", true);
    save("map/..2/p", 2);
    relink("..2", "map/..data");
    expect_rules(2);
    save("map/..3/p", 3);
    relink("..3", "map/..data");
    file_remove_tree("map/..2");
    expect_rules(3);
}

static void test_link_to_another_folder(void **state)
{
    (void)state;
    save("git/p", 1);
    save("etc/other", 3);

    char *target = realpath("git/p", NULL);
    relink(target, "etc/p");
    free(target);
    start("etc/p", true);
    save("git/p.tmp", 2);
    assert_int_equal(rename("git/p.tmp", "git/p"), 0);
    expect_rules(2);
    relink("../etc/other", "etc/p");
    expect_rules(3);
    save("etc/other", 4);
    expect_rules(4);
}

static void test_replaced_folders(void **state)
{
    (void)state;
    save("a/b/p", 1);
    start("a/b/p", true);
    save("new/b/p", 2);
    assert_int_equal(renameat2(AT_FDCWD, "new", AT_FDCWD, "a", RENAME_EXCHANGE), 0);
    expect_rules(2);

    /* Like a shell that sits in the folder. */
    int held = open("a/b", O_RDONLY | O_CLOEXEC);
    assert_int_equal(unlink("a/b/p"), 0);
    expect_error("No such file");
    file_remove_tree("a");
    save("a/b/p", 3);
    expect_rules(3);
    close(held);
}

static void test_default_path_appears_later(void **state)
{
    (void)state;
    start("home/.config/ovd/p", false);
    assert_null(now->path);
    assert_null(now->error);

    int before = reads;
    assert_int_equal(mkdir("home", 0700), 0);
    run_until(reads > before);
    fixture_write("home/.config/ovd/p", "version: 9");
    expect_error("version '9'");
    assert_null(now->path);
    assert_int_equal(unlink("home/.config/ovd/p"), 0);
    expect_rules(0);
    save("home/.config/ovd/p", 1);
    expect_rules(1);
    assert_non_null(now->path);
    assert_int_equal(unlink("home/.config/ovd/p"), 0);
    expect_error("No such file");
    assert_int_equal(policy_rule_count(now->policy), 1);
}

static void test_other_files_cost_nothing(void **state)
{
    (void)state;
    save("etc/p", 1);
    fixture_write("etc/log", "");
    start("etc/p", true);
    turn();

    int before = reads;
    fixture_write("etc/log", "a line");
    fixture_write("above", "");
    assert_false(has_events(0));
    assert_int_equal(uv_backend_timeout(&loop), -1);
    fixture_write("etc/new", "");
    run_quietly();
    assert_int_equal(reads, before);
}

static void test_reload_without_inotify_reads_after_the_call(void **state)
{
    int first = 0, second = 0;

    (void)state;
    no_inotify = true;
    save("p", 1);
    start("p", true);

    int before = reads;
    live_policy_reload(live, count_call, &first);
    for (uint64_t end = clock_after_ms(DEADLINE_MS); reads == before; has_events(5))
        assert_true(clock_now_ns() < end);
    save("p", 2);
    live_policy_reload(live, NULL, NULL);
    live_policy_reload(live, count_call, &second);
    assert_int_equal(first + second, 0);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(policy_rule_count(now->policy), 2);
    assert_int_equal(first + second, 2);
}

static void test_closing_answers_reloads_once(void **state)
{
    int calls = 0;

    (void)state;
    save("p", 1);
    start("p", true);
    save("p", 2);
    live_policy_reload(live, count_call, &calls);
    live_policy_reload(live, count_call, &calls);
    live_policy_close(live);
    live = NULL;
    assert_int_equal(calls, 2);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(calls, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        live_test(test_a_bad_file_fails_the_start),
        live_test(test_ways_of_saving),
        live_test(test_bad_saves_keep_the_old_policy),
        live_test(test_half_a_file_waits_for_its_writer),
        live_test(test_config_map),
        live_test(test_link_to_another_folder),
        live_test(test_replaced_folders),
        live_test(test_default_path_appears_later),
        live_test(test_other_files_cost_nothing),
        live_test(test_reload_without_inotify_reads_after_the_call),
        live_test(test_closing_answers_reloads_once),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
