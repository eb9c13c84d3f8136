/* Parsing of ovctl's command line, and the consistency of its tables. */
#include "unit.h"

#include "base/array.h"
#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/keys.h"

static struct cli cli;
static struct error err;

/* The words of `line` are the arguments. */
static int parse(const char *line)
{
    static char copy[256], *argv[32];
    int argc = 0;

    snprintf(copy, sizeof copy, "ovctl %s", line);
    for (char *word = strtok(copy, " "); word; word = strtok(NULL, " "))
        argv[argc++] = word;
    argv[argc] = NULL;
    cli_clear(&cli);
    return cli_parse(command_table, argc, argv, &cli, &err);
}

static int clear(void **state)
{
    (void)state;
    cli_clear(&cli);
    return 0;
}

static void no_command_means_status(void **state)
{
    (void)state;
    assert_int_equal(parse("--json"), 0);
    assert_string_equal(cli.command->name, "status");
    assert_int_equal(cli.timeout_ms, 5000);
}

static void options_go_anywhere(void **state)
{
    static const char *const LINES[] = {
        "--json --socket s --timeout 2s deny add a n=1 --note x",
        "deny --json add --socket=s a --timeout=2s --note x n=1",
        "deny add a n=1 --note=x --socket s --timeout 2000ms --json",
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(LINES); i++) {
        assert_int_equal(parse(LINES[i]), 0);
        assert_string_equal(cli.command->name, "deny add");
        assert_non_null(cli.options[OPTION_JSON]);
        assert_string_equal(cli.options[OPTION_SOCKET], "s");
        assert_string_equal(cli.options[OPTION_NOTE], "x");
        assert_int_equal(cli.timeout_ms, 2000);
        assert_int_equal(cli.arg_count, 2);
        assert_string_equal(cli.args[0], "a");
        assert_string_equal(cli.args[1], "n=1");
    }
}

static void values_and_words_may_look_like_options(void **state)
{
    (void)state;
    assert_int_equal(parse("deny add a --note --json"), 0);
    assert_string_equal(cli.options[OPTION_NOTE], "--json");
    assert_null(cli.options[OPTION_JSON]);
    assert_int_equal(parse("policy check -- --odd.yaml"), 0);
    assert_string_equal(cli.args[0], "--odd.yaml");
}

static void every_overrides_folder_is_kept(void **state)
{
    (void)state;
    assert_int_equal(parse("policy check --overrides a p.yaml --overrides b"), 0);
    assert_int_equal(cli.folder_count, 2);
    assert_string_equal(cli.folders[0], "a");
    assert_string_equal(cli.folders[1], "b");
}

static void timeouts_fit_libovd(void **state)
{
    (void)state;
    assert_int_equal(parse("run rms_norm"), 0);
    assert_int_equal(cli.timeout_ms, 600000);
    assert_int_equal(parse("status --timeout 100d"), 0);
    assert_int_equal(cli.timeout_ms, INT32_MAX);
}

static void help_needs_no_arguments(void **state)
{
    (void)state;
    assert_int_equal(parse("help deny show"), 0);
    assert_string_equal(cli.command->name, "deny show");
    assert_non_null(cli.options[OPTION_HELP]);
    assert_int_equal(parse("deny -h"), 0);
    assert_null(cli.command);
    assert_string_equal(cli.group, "deny");
}

static void mistakes_are_named(void **state)
{
    static const char *const CASES[][2] = {
        {"stats", "unknown command 'stats'"},
        {"help stats", "unknown command 'stats'"},
        {"den list", "unknown command 'den'"},
        {"deny", "deny needs one of list, show, add, rm"},
        {"deny ls", "deny has no command 'ls'"},
        {"deny show", "deny show needs ID"},
        {"deny show a b", "does not expect 'b'"},
        {"status --bogus", "unknown option '--bogus'"},
        {"status -x", "unknown option '-x'"},
        {"status --wait", "status has no option --wait"},
        {"status --json=1", "--json takes no value"},
        {"status --socket", "--socket needs PATH"},
        {"status --socket=", "--socket is empty"},
        {"status --timeout 5", "--timeout: '5' is not a duration"},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        assert_int_equal(parse(CASES[i][0]), ERR_USAGE);
        assert_contains(err.message, CASES[i][1]);
    }
}

static void every_option_belongs_to_a_command(void **state)
{
    unsigned used = GLOBAL_OPTIONS;

    (void)state;
    for (const struct command *row = command_table; row->name; row++) {
        assert_true(row->act && row->print && row->timeout_ms > 0);
        used |= row->options;
    }
    assert_int_equal(used, OPTION(COUNT) - 1);
}

static void a_shape_past_a_limit_is_not_wrong_usage(void **state)
{
    struct call call;

    (void)state;
    assert_int_equal(parse("run rms_norm m=99999999999 n=99999999999"), 0);
    assert_int_equal(keys_example(&cli, &call, &err), ERR_LIMIT);
    assert_int_equal(parse("run rms_norm m=many"), 0);
    assert_int_equal(keys_example(&cli, &call, &err), ERR_USAGE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_command_means_status),
        cmocka_unit_test(options_go_anywhere),
        cmocka_unit_test(values_and_words_may_look_like_options),
        cmocka_unit_test(every_overrides_folder_is_kept),
        cmocka_unit_test(timeouts_fit_libovd),
        cmocka_unit_test(help_needs_no_arguments),
        cmocka_unit_test(mistakes_are_named),
        cmocka_unit_test(every_option_belongs_to_a_command),
        cmocka_unit_test(a_shape_past_a_limit_is_not_wrong_usage),
    };

    return cmocka_run_group_tests(tests, NULL, clear);
}
