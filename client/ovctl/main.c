/* ovctl: parse the command line, get the answer, print it, and choose the exit status. */
#include <errno.h>
#include <locale.h>
#include <signal.h>
#include <stdio.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/help.h"
#include "client/ovctl/output/print.h"

enum { EXIT_DONE, EXIT_FAILED, EXIT_USAGE, EXIT_NO_DAEMON };

static int act(struct cli *cli, struct error *err)
{
    json_t *answer = NULL;
    int rc = cli->command->act(cli, &answer, err);

    if (answer && cli->options[OPTION_JSON]) {
        json_dumpf(answer, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
        putchar('\n');
    } else if (answer) {
        cli->command->print(answer);
    }
    json_decref(answer);
    return rc;
}

static bool flush_answer(void)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return true;
    /* A reader such as `head` has left on purpose, and needs no message. */
    if (errno != EPIPE)
        print_diagnostic("ovctl: cannot write to standard output: %m");
    return false;
}

static int report(const struct cli *cli, int rc, const struct error *err)
{
    const char *topic = cli->command ? cli->command->name : cli->group;

    print_diagnostic("%s%s", rc == ERR_IN_FILE ? "" : "ovctl: ", err->message);
    if (rc == ERR_TIMEOUT)
        print_diagnostic("Use --timeout to wait longer.");
    if (rc != ERR_USAGE)
        return rc == ERR_NO_DAEMON ? EXIT_NO_DAEMON : EXIT_FAILED;
    print_diagnostic("See `ovctl help%s%s`.", topic ? " " : "", topic ? topic : "");
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    struct error err = {0};
    struct cli cli;

    /* The locale lets tables measure UTF-8. A failed write must give an error, not a signal. */
    setlocale(LC_CTYPE, "C.UTF-8");
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    int rc = cli_parse(command_table, argc, argv, &cli, &err);
    if (!rc && cli.options[OPTION_HELP])
        help_print(&cli);
    else if (!rc && cli.options[OPTION_VERSION])
        puts("ovctl " OVD_VERSION);
    else if (!rc)
        rc = act(&cli, &err);

    int status = flush_answer() ? EXIT_DONE : EXIT_FAILED;
    if (rc)
        status = report(&cli, rc, &err);
    cli_clear(&cli);
    return status;
}
