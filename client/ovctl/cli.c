#include "client/ovctl/cli.h"

#include <getopt.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/text.h"
#include "base/units.h"

/*
 * getopt_long returns 1 for an argument that is not an option, and a character for a short option
 * or a mistake. Long options are numbered above those.
 */
#define WORD 1
#define FIRST_OPTION 256

const struct option_spec cli_options[OPTION_COUNT] = {
    [OPTION_SOCKET] = {"socket", "PATH",
                       "the daemon's socket (default: $OVD_SOCKET, else yours, else the system's)"},
    [OPTION_JSON] = {"json", NULL, "print the answer as JSON"},
    [OPTION_TIMEOUT] = {"timeout", "DURATION", "how long to wait for each answer"},
    [OPTION_HELP] = {"help", NULL, "print help"},
    [OPTION_VERSION] = {"version", NULL, "print the release"},
    [OPTION_IN] = {"in", "FILE", "read the inputs from a safetensors file"},
    [OPTION_OUT] = {"out", "FILE", "write every output to a safetensors file"},
    [OPTION_DEVICE] = {"device", "DEVICE",
                       "a name or number from `ovctl status` (default: the first)"},
    [OPTION_WAIT] = {"wait", NULL, "wait until an override is proven, as `first_call: wait` does"},
    [OPTION_REFERENCE] = {"reference", NULL, "use no override"},
    [OPTION_CHECK] = {"check", NULL, "compare the outputs with fp64, and fail if they are wrong"},
    [OPTION_SEED] = {"seed", "NUMBER", "the seed of the generated inputs (default: 0)"},
    [OPTION_STATE] = {"state", "DIR", "read this state folder, with no daemon"},
    [OPTION_FOR] = {"for", "DURATION",
                    "let the denial expire, as in 30m, 1h or 7d (default: never)"},
    [OPTION_NOTE] = {"note", "TEXT", "why, for the record"},
    [OPTION_ALL] = {"all", NULL, "clear every report, of every user"},
    [OPTION_BACKEND] = {"backend", "NAME",
                        "cuda or host (default: the one that ovd would use here)"},
    [OPTION_ARCH] = {"arch", "ARCH", "only compile, for a GPU such as sm_90"},
    [OPTION_CALL] = {"call", "FILE", "check the exact call in this JSON file, in place of keys"},
    [OPTION_POLICY] = {"policy", "FILE", "take the limits and allowances from this policy"},
    [OPTION_OVERRIDES] = {"overrides", "DIR",
                          "an override's folder, or a folder of them; may be repeated"},
    [OPTION_OP] = {"op", "OP", "only those of this op"},
    [OPTION_OVERRIDE] = {"override", "NAME", "only those of this override"},
    [OPTION_REASON] = {"reason", "REASON", "only those with this reason, such as launch_timeout"},
    [OPTION_NEWER] = {"newer-than", "AGE", "only those made within this time, as in 1h"},
    [OPTION_OLDER] = {"older-than", "AGE", "only those made longer ago than this, as in 7d"},
    [OPTION_FOLLOW] = {"follow", NULL, "go on printing events as they come, through restarts"},
    [OPTION_ONCE] = {"once", NULL, "print the table once, as when the output is not a terminal"},
    [OPTION_INTERVAL] = {"interval", "DURATION", "the time between updates (default: 1s)"},
    [OPTION_DRY_RUN] = {"dry-run", NULL, "change nothing, and show what it would affect"},
    [OPTION_USER] = {"user", "USER", "as for a call of this user, by name or uid (default: you)"},
};

static int refuse_option(int found, const char *typed, struct error *err)
{
    if (optopt >= FIRST_OPTION) {
        const struct option_spec *spec = &cli_options[optopt - FIRST_OPTION];
        return found == ':' ? error_set(err, ERR_USAGE, "--%s needs %s", spec->name, spec->value)
                            : error_set(err, ERR_USAGE, "--%s takes no value", spec->name);
    }
    return optopt ? error_set(err, ERR_USAGE, "unknown option '-%c'", optopt)
                  : error_set(err, ERR_USAGE, "unknown option '%.80s'", typed);
}

static int split_arguments(int argc, char **argv, struct cli *cli, struct error *err)
{
    struct option known[OPTION_COUNT + 1] = {0};

    for (int i = 0; i < OPTION_COUNT; i++)
        known[i] = (struct option){cli_options[i].name, cli_options[i].value != NULL, NULL,
                                   FIRST_OPTION + i};
    optind = 0;
    for (int found; (found = getopt_long(argc, argv, "-:h", known, NULL)) != -1;) {
        int option = found == 'h' ? OPTION_HELP : found - FIRST_OPTION;

        if (found == WORD) {
            cli->args[cli->arg_count++] = optarg;
            continue;
        }
        if (option < 0)
            return refuse_option(found, argv[optind - 1], err);
        if (optarg && !*optarg && option != OPTION_NOTE)
            return error_set(err, ERR_USAGE, "--%s is empty: expected %s", cli_options[option].name,
                             cli_options[option].value);
        cli->options[option] = optarg ? optarg : "";
        if (option == OPTION_OVERRIDES || option == OPTION_OVERRIDE)
            cli->folders[cli->folder_count++] = optarg;
    }
    while (optind < argc)
        cli->args[cli->arg_count++] = argv[optind++];
    return 0;
}

static const char *take_word(struct cli *cli)
{
    const char *word = cli->args[0];

    memmove(cli->args, cli->args + 1, cli->arg_count-- * sizeof *cli->args);
    return word;
}

bool cli_in_group(const struct command *command, const char *group)
{
    size_t length = strlen(group);

    return strncmp(command->name, group, length) == 0 && command->name[length] == ' ';
}

static int find_in_group(struct cli *cli, struct error *err)
{
    const char *word = cli->arg_count ? take_word(cli) : NULL;
    char known[160] = "";

    for (const struct command *row = cli->commands; row->name; row++) {
        if (!cli_in_group(row, cli->group))
            continue;
        const char *name = strchr(row->name, ' ') + 1;
        if (word && strcmp(name, word) == 0) {
            cli->command = row;
            return 0;
        }
        text_append_item(known, sizeof known, name);
    }
    if (word)
        return error_set(err, ERR_USAGE, "%s has no command '%.80s': expected %s", cli->group, word,
                         known);
    return cli->options[OPTION_HELP]
               ? 0
               : error_set(err, ERR_USAGE, "%s needs one of %s", cli->group, known);
}

static int find_command(struct cli *cli, struct error *err)
{
    if (cli->arg_count && strcmp(cli->args[0], "help") == 0)
        cli->options[OPTION_HELP] = take_word(cli);
    if (!cli->arg_count) {
        cli->command = cli->options[OPTION_HELP] ? NULL : cli->commands;
        return 0;
    }

    const char *word = take_word(cli);
    for (const struct command *row = cli->commands; row->name; row++) {
        if (strcmp(row->name, word) == 0) {
            cli->command = row;
            return 0;
        }
        if (cli_in_group(row, word)) {
            cli->group = word;
            return find_in_group(cli, err);
        }
    }
    return error_set(err, ERR_USAGE, "unknown command '%.80s'", word);
}

static int check_usage(const struct cli *cli, struct error *err)
{
    const struct command *command = cli->command;

    for (int i = 0; i < OPTION_COUNT; i++) {
        if (cli->options[i] && !((GLOBAL_OPTIONS | command->options) >> i & 1))
            return error_set(err, ERR_USAGE, "%s has no option --%s", command->name,
                             cli_options[i].name);
    }
    if (cli->arg_count < command->min_args)
        return error_set(err, ERR_USAGE, "%s needs %s", command->name, command->arguments);
    if (cli->arg_count > command->max_args)
        return error_set(err, ERR_USAGE, "%s does not expect '%.80s'", command->name,
                         cli->args[command->max_args]);
    for (size_t i = 0; i < cli->arg_count; i++) {
        if (!*cli->args[i])
            return error_set(err, ERR_USAGE, "an argument is empty: %s expects %s", command->name,
                             command->arguments);
    }
    return 0;
}

char *cli_text(const struct cli *cli, enum cli_option option)
{
    return (char *)(cli->options[option] ? cli->options[option] : "");
}

static int bad_value(enum cli_option option, struct error *err)
{
    return error_set(err, ERR_USAGE, "--%s: %s", cli_options[option].name, err->message);
}

int cli_duration(const struct cli *cli, enum cli_option option, uint64_t *ms, struct error *err)
{
    const char *text = cli->options[option];

    return text && units_parse_duration(text, ms, err) ? bad_value(option, err) : 0;
}

int cli_count(const struct cli *cli, enum cli_option option, int64_t *count, struct error *err)
{
    const char *text = cli->options[option];

    return text && units_parse_count(text, count, err) ? bad_value(option, err) : 0;
}

int cli_parse(const struct command *commands, int argc, char **argv, struct cli *cli,
              struct error *err)
{
    *cli = (struct cli){.commands = commands,
                        .args = alloc_zeroed((size_t)argc + 1, sizeof *cli->args),
                        .folders = alloc_zeroed((size_t)argc + 1, sizeof *cli->folders)};

    int rc = split_arguments(argc, argv, cli, err);
    if (!rc)
        rc = find_command(cli, err);
    else if (cli->arg_count) /* so that the message can point to the right help */
        find_command(cli, &(struct error){0});
    if (rc || !cli->command || cli->options[OPTION_HELP] || cli->options[OPTION_VERSION])
        return rc;
    /* In a command that takes --overrides, --override is an abbreviation of that. */
    if (cli->options[OPTION_OVERRIDE] && cli->command->options & OPTION(OVERRIDES)) {
        cli->options[OPTION_OVERRIDES] = cli->options[OPTION_OVERRIDE];
        cli->options[OPTION_OVERRIDE] = NULL;
    }
    if (!cli->options[OPTION_OVERRIDES])
        cli->folder_count = 0;

    uint64_t ms = (uint64_t)cli->command->timeout_ms;
    rc = cli_duration(cli, OPTION_TIMEOUT, &ms, err);
    cli->timeout_ms = ms < INT_MAX ? (int)ms : INT_MAX;
    return rc ? rc : check_usage(cli, err);
}

void cli_clear(struct cli *cli)
{
    free(cli->args);
    free(cli->folders);
    *cli = (struct cli){0};
}
