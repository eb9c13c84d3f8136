/* Denials over time and across restarts, on a real store. */
#include <lmdb.h>
#include <search.h>
#include <sodium.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"
#include "daemon/denials/auto_deny.h"
#include "daemon/roles/roles.h"
#include "example.h"
#include "proto/frame.h"
#include "proto/reason.h"

#define NOW 1000000
#define HOUR ((int64_t)AUTO_DENY_TIMEOUT_DURATION_S)

static const struct override OVERRIDE = {.name = "fast", .op = &rms_norm_op};
static const struct failure TIMEOUT = {REASON_LAUNCH_TIMEOUT, true, "slow"};
static const struct failure FAULT = {REASON_LAUNCH_FAULT, false, "bad", "evidence \xff"};

static char state_folder[32], folder[64];
static struct denylist list;
static struct machine machine;
static struct shape shape;
static struct denial_target target;

/* The daemon keeps its denylist until it exits, so only a test has to free one. */
static void close_list(void)
{
    tdestroy(list.index.by_id, free);
    free(list.index.tallies);
    free(list.ban_ids);
    list.index = (struct denial_index){0};
    list.ban_ids = NULL;
    list.policy = NULL;
}

static void on_written(void *context)
{
    (void)context;
}

/* A moment at which the date has never been set. */
static struct clock_reading at(int64_t date)
{
    return (struct clock_reading){date, date - NOW + 100, "a boot"};
}

static int open_store(struct error *err)
{
    list.store = NULL;
    close_list();

    int rc = store_open(uv_default_loop(), state_folder, &store_denials, on_written, NULL,
                        &list.store, err);
    if (!rc)
        denylist_open(&list, at(NOW));
    return rc;
}

static void restart(void)
{
    struct error err;

    store_close(list.store);
    assert_int_equal(open_store(&err), 0);
}

static int set_up(void **state)
{
    struct error err;

    (void)state;
    text_copy(state_folder, sizeof state_folder, P_tmpdir "/ovd-unit-XXXXXX");
    machine.devices[0] = (struct device){.model = "one model"};
    machine.devices[1] = (struct device){.model = "another"};
    machine.device_count = 2;
    target =
        (struct denial_target){&OVERRIDE, "variant", false, &machine, &machine.devices[0], &shape};
    if (!mkdtemp(state_folder))
        return 1;
    snprintf(folder, sizeof folder, "%s/%s", state_folder, store_denials.name);
    return open_store(&err);
}

static int tear_down(void **state)
{
    (void)state;
    store_close(list.store);
    file_remove_tree(state_folder);
    return 0;
}

static struct denial_brief blame(const char *keys, const struct failure *failure, int64_t now)
{
    shape = example_shape(keys);
    denylist_follow_clock(&list, at(now));
    return auto_deny_record(&list, &target, DENY_CLASS, failure);
}

static struct denial_brief ban(char *key, const char *note)
{
    struct op_filter pattern;
    struct denial_brief brief;
    struct error err;

    assert_int_equal(pattern_parse(&rms_norm_op, &key, 1, &pattern, &err), 0);

    Ovd__Denial *denial = denial_new_ban(OVERRIDE.name, &pattern, note, "");
    denylist_prepare_ban(&list, denial, 0);
    denylist_put_new(&list, *denial);
    text_copy(brief.id, sizeof brief.id, denial->id);
    matcher_clear_filter(&pattern);
    frame_free(denial);
    return brief;
}

static bool is_denied_at(const char *keys, struct clock_reading now)
{
    struct denial_brief brief;

    shape = example_shape(keys);
    denylist_follow_clock(&list, now);
    return denylist_find(&list, &target, &brief);
}

static bool is_denied(const char *keys, int64_t now)
{
    return is_denied_at(keys, at(now));
}

static void test_a_denial_covers_one_class_variant_and_model(void **state)
{
    (void)state;
    blame("m=5", &FAULT, NOW);
    restart();
    assert_true(is_denied("m=8", NOW + 1000 * HOUR));
    assert_false(is_denied("m=9", NOW));
    assert_false(is_denied("m=5 align=8", NOW));
    target.device = &machine.devices[1];
    assert_false(is_denied("m=5", NOW));
    target.device = &machine.devices[0];
    target.variant = "changed";
    assert_false(is_denied("m=5", NOW));
}

static void test_first_timeout_expires_and_a_repeat_does_not(void **state)
{
    (void)state;
    blame("m=5", &TIMEOUT, NOW);
    assert_int_equal(blame("m=5", &TIMEOUT, NOW).expires, NOW + HOUR);
    assert_true(is_denied("m=5", NOW + HOUR - 1));
    assert_false(is_denied("m=5", NOW + HOUR));
    restart();

    struct denial_brief repeat = blame("m=6", &TIMEOUT, NOW + HOUR);
    assert_int_equal(repeat.expires, 0);
    denylist_remove(&list, repeat.id, "", "");
    assert_int_not_equal(blame("m=6", &TIMEOUT, NOW + HOUR).expires, 0);
}

static void test_a_timed_denial_lasts_by_whichever_clock_gives_it_longer(void **state)
{
    struct clock_reading ahead = at(NOW + 60), behind = at(NOW + 2 * HOUR);

    (void)state;
    blame("m=5", &TIMEOUT, NOW);
    restart();
    ahead.date += 2 * HOUR;
    assert_true(is_denied_at("m=5", ahead));
    assert_int_equal(list.index.tallies[0].in_force, 1);

    uint64_t serial = list.serial;
    assert_false(is_denied("m=5", NOW + 2 * HOUR));
    assert_int_equal(list.index.tallies[0].in_force, 0);
    behind.date = NOW;
    assert_true(is_denied_at("m=5", behind));
    assert_int_equal(list.serial, serial + 2);

    ahead.boot_id = "the next boot";
    assert_false(is_denied_at("m=5", ahead));
}

static void test_three_classes_deny_the_variant(void **state)
{
    (void)state;
    blame("m=1", &FAULT, NOW);
    blame("m=2", &FAULT, NOW);
    assert_false(is_denied("m=100", NOW));
    blame("m=4", &TIMEOUT, NOW);
    assert_true(is_denied("m=100", NOW));
    assert_false(is_denied("m=100", NOW + HOUR));
    blame("m=8", &FAULT, NOW + HOUR);
    assert_true(is_denied("m=100", NOW + 1000 * HOUR));
}

static void test_three_classes_do_not_weaken_a_live_denial_of_the_variant(void **state)
{
    struct denial_target live = target;

    (void)state;
    blame("m=1", &TIMEOUT, NOW);
    blame("m=2", &TIMEOUT, NOW);
    live.live_plan_hash = "a plan";
    auto_deny_record(&list, &live, DENY_VARIANT, &(struct failure){REASON_WRONG_RESULT});
    blame("m=4", &TIMEOUT, NOW);
    assert_true(is_denied("m=100", NOW + HOUR));
}

static void test_what_a_policy_may_waive_is_only_a_record(void **state)
{
    static const struct failure SLOWER = {REASON_SLOWER};

    (void)state;
    blame("m=1", &SLOWER, NOW);
    blame("m=2", &SLOWER, NOW);
    assert_true(denylist_has(&list, blame("m=4", &SLOWER, NOW).id, REASON_SLOWER));
    assert_false(is_denied("m=4", NOW));
    assert_int_equal(blame("m=4", &TIMEOUT, NOW).expires, NOW + HOUR);
    assert_false(is_denied("m=100", NOW));
}

/* Stored denials are found by these, so they are part of the store's format. */
static void test_ids_never_change(void **state)
{
    (void)state;
    assert_string_equal(blame("m=5 n=128 dtype=f16", &FAULT, NOW).id, "88599cba1d4ac97a");
    assert_string_equal(ban("n=128", "").id, "1e400b9956765bdf");
}

static void test_a_class_names_only_the_options_in_use(void **state)
{
    struct shape plain = example_shape("dtype=f32");
    struct shape full = example_shape("out_dtype=f32 weight_offset=0.5 round_before_weight=yes");
    struct shape fused = example_shape("bias=f32 residual=yes in_place=yes");
    char text[SHAPE_TEXT_BYTES];

    (void)state;
    assert_string_equal(class_text_format(&fused, text),
                        "weight=bf16 bias=f32 residual=yes in_place=yes");
    assert_string_equal(class_text_format(&plain, text), "dtype=f32 weight=f32");
    assert_string_equal(class_text_format(&full, text),
                        "weight=bf16 out_dtype=f32 weight_offset=yes round_before_weight=yes");
}

static void test_pages_merge_disk_and_memory(void **state)
{
    char after[STORE_ID_BYTES] = "", last[STORE_ID_BYTES] = "", variant[16];
    struct denial_brief first = blame("", &FAULT, NOW);
    int total = 2 * DENYLIST_PAGE_DENIALS + 10, listed = 0;

    (void)state;
    target.variant = variant;
    for (int i = 0; i < total; i++) {
        snprintf(variant, sizeof variant, "%d", i);
        blame("", i % 10 ? &FAULT : &TIMEOUT, NOW);
        if (i == total / 2)
            restart();
    }
    denylist_remove(&list, first.id, "", "");
    denylist_follow_clock(&list, at(NOW + HOUR));
    do {
        Ovd__Denials page = OVD__DENIALS__INIT;
        denylist_page(&list, "", after, &page);
        for (size_t i = 0; i < page.n_denials; i++, listed++) {
            assert_true(strcmp(last, page.denials[i]->id) < 0);
            assert_string_equal(page.denials[i]->evidence, "evidence ?");
            text_copy(last, sizeof last, page.denials[i]->id);
        }
        text_copy(after, sizeof after, page.next);
        denylist_free_page(&page);
    } while (*after);
    assert_int_equal(listed, total / 10 * 9);
}

/* Removing many large records in one commit is what makes LMDB leave its last pages unwritten. */
static void test_store_opens_after_removals(void **state)
{
    char ids[40][STORE_ID_BYTES], note[1000] = "";

    memset(note, 'x', sizeof note - 1);
    for (int count = 6; count < 40; count++) {
        assert_false(tear_down(state) || set_up(state));
        for (int i = 0; i < count; i++) {
            char key[32];

            snprintf(key, sizeof key, "m=%d", count * 100 + i);
            memcpy(ids[i], ban(key, note).id, STORE_ID_BYTES);
            restart();
        }
        for (int i = count % 4; i < count; i++)
            denylist_remove(&list, ids[i], "", "");
        restart();
        assert_null(store_get(list.store, ids[count - 1]));
    }
}

static char *read_data_file(size_t *size)
{
    char path[96], *data;
    struct error err;

    snprintf(path, sizeof path, "%s/data.mdb", folder);
    assert_int_equal(file_read(path, 1 << 20, &data, size, &err), 0);
    return data;
}

static void test_later_format_is_refused_untouched(void **state)
{
    MDB_env *env;
    MDB_txn *txn;
    MDB_dbi table;
    size_t size, size_after;
    struct error err;

    (void)state;
    blame("", &FAULT, NOW);
    store_close(list.store);
    assert_false(mdb_env_create(&env) || mdb_env_open(env, folder, 0, 0600) ||
                 mdb_txn_begin(env, NULL, 0, &txn) || mdb_dbi_open(txn, NULL, 0, &table) ||
                 mdb_put(txn, table, &(MDB_val){7, "~format"}, &(MDB_val){1, "3"}, 0) ||
                 mdb_txn_commit(txn));
    mdb_env_close(env);

    char *before = read_data_file(&size);
    assert_int_equal(open_store(&err), ERR_VERSION);
    assert_contains(err.message, "format 3");
    char *after = read_data_file(&size_after);
    assert_int_equal(size_after, size);
    assert_memory_equal(after, before, size);
    free(before);
    free(after);
}

static void test_store_cut_short_is_refused(void **state)
{
    char path[96];
    struct error err;

    (void)state;
    blame("", &FAULT, NOW);
    store_close(list.store);
    snprintf(path, sizeof path, "%s/data.mdb", folder);
    assert_int_equal(truncate(path, 2L * getpagesize()), 0);
    assert_int_not_equal(open_store(&err), 0);
    assert_contains(err.message, "cut short");
}

#define store_test(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        store_test(test_a_denial_covers_one_class_variant_and_model),
        store_test(test_first_timeout_expires_and_a_repeat_does_not),
        store_test(test_a_timed_denial_lasts_by_whichever_clock_gives_it_longer),
        store_test(test_three_classes_deny_the_variant),
        store_test(test_three_classes_do_not_weaken_a_live_denial_of_the_variant),
        store_test(test_what_a_policy_may_waive_is_only_a_record),
        store_test(test_ids_never_change),
        cmocka_unit_test(test_a_class_names_only_the_options_in_use),
        store_test(test_pages_merge_disk_and_memory),
        store_test(test_store_opens_after_removals),
        store_test(test_later_format_is_refused_untouched),
        store_test(test_store_cut_short_is_refused),
    };

    if (sodium_init() < 0)
        return 1;
    return argc == 3 ? roles_main(argv[2]) : cmocka_run_group_tests(tests, NULL, NULL);
}
