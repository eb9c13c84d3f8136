/* ovd-run: makes sure that a daemon answers, and then becomes a command whose Pythons use it. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/file.h"
#include "base/text.h"
#include "client/run/autostart.h"

/* As env(1) has them. */
enum { EXIT_USAGE = 125, EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

static const char HELP[] =
    "Usage: ovd-run [--] COMMAND [ARG]...\n"
    "       ovd-run --start-daemon\n\n"
    "Runs the command with ovd serving PyTorch in every Python process below it. Starts your\n"
    "daemon first if none answers. With OVD_DISABLE=1, it only runs the command.\n\n"
    "  --start-daemon            only start the daemon, if none answers\n"
    "  --help                    print this\n"
    "  --version                 print the release\n";

/* ovd/_core.py reads the variable in the same way. */
static bool is_disabled(void)
{
    static const char *const WORDS_FOR_NO[] = {"", "0", "false", "no", "off"};
    const char *value = getenv("OVD_DISABLE");

    for (size_t i = 0; value && i < ARRAY_COUNT(WORDS_FOR_NO); i++) {
        if (strcasecmp(value, WORDS_FOR_NO[i]) == 0)
            return false;
    }
    return value != NULL;
}

/* Finds the folder with ovd's sitecustomize.py. The caller frees it. NULL on failure. */
static char *find_site_folder(struct error *err)
{
    /* In a wheel, in the build tree, and in any other installation. */
    static const char *const PLACES[] = {"../_site", "../python/ovd/_site",
                                         "../share/ovd/python/ovd/_site"};
    char *folder = NULL;

    for (size_t i = 0; !folder && i < ARRAY_COUNT(PLACES); i++) {
        char *place = file_beside_program(PLACES[i]);

        folder = realpath(place, NULL);
        if (!folder)
            error_format(err, ERR_NOT_FOUND, "ovd's Python package is missing: %s: %m", place);
        free(place);
    }
    if (folder && strchr(folder, ':')) {
        error_format(err, ERR_INVALID, "PYTHONPATH cannot hold %s, which has a colon", folder);
        free(folder);
        return NULL;
    }
    return folder;
}

static void complain(const char *what, struct error *err)
{
    fprintf(stderr, "ovd: %s: %s\n", what, text_sanitize(err->message, false));
}

/*
 * Works in a child, which has ended before the command starts. So the command inherits no signal
 * setting or descriptor from this work, and the daemon is not its child.
 */
static bool has_daemon(const char *failure)
{
    struct sigaction inherited;
    struct error err;
    int status = 1;

    /* While SIGCHLD is ignored, a child leaves no status. */
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &inherited);

    pid_t child = fork();
    if (child == 0) {
        int rc = autostart_daemon(&err);

        if (rc)
            complain(failure, &err);
        _exit(rc != 0);
    }
    if (child > 0) {
        waitpid(child, &status, 0);
    } else {
        error_format(&err, ERR_SYSTEM, "fork: %m");
        complain(failure, &err);
    }
    sigaction(SIGCHLD, &inherited, NULL);
    return status == 0;
}

/* ovd/torch/_startup.py sets the same variables. */
static void serve_pythons(void)
{
    static const char FAILURE[] = "the job runs without ovd";
    const char *others = getenv("PYTHONPATH");
    struct error err;
    char *site = find_site_folder(&err);

    if (!site)
        complain(FAILURE, &err);
    if (site && has_daemon(FAILURE)) {
        char *path = others && *others ? alloc_format("%s:%s", site, others) : alloc_string(site);

        setenv("PYTHONPATH", path, 1);
        setenv("OVD_RUN", "on", 0);
        free(path);
    } else {
        unsetenv("OVD_RUN");
    }
    free(site);
}

static int refuse(const char *what, char *word)
{
    fprintf(stderr, "ovd-run: %s%s\nTry 'ovd-run --help'.\n", what,
            word ? text_sanitize(word, false) : "");
    return EXIT_USAGE;
}

static int run_option(char *option, bool is_alone)
{
    if (strcmp(option, "--help") == 0 || strcmp(option, "-h") == 0)
        return fputs(HELP, stdout) < 0;
    if (strcmp(option, "--version") == 0)
        return puts("ovd-run " OVD_VERSION) < 0;
    if (strcmp(option, "--start-daemon") != 0)
        return refuse("unknown option ", option);
    return is_alone ? !has_daemon("no daemon") : refuse("--start-daemon takes no command", NULL);
}

int main(int argc, char **argv)
{
    char **command = argv + (argc > 0);

    if (*command && strcmp(*command, "--") == 0)
        command++;
    else if (*command && **command == '-')
        return run_option(*command, !command[1]);
    if (!*command)
        return refuse("expected a command", NULL);
    if (!is_disabled())
        serve_pythons();
    execvp(*command, command);

    int number = errno;
    size_t length = strlen(*command);
    bool is_script = length > 3 && strcmp(*command + length - 3, ".py") == 0;
    fprintf(stderr, "ovd-run: cannot run '%s': %s%s\n", text_sanitize(*command, false),
            strerror(number), is_script ? ". To run a script, put `python` before it." : "");
    return number == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}
