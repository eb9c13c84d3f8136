/* The entry point. ovd runs as the supervisor, or with --role as one of its children. */
#include <signal.h>
#include <sodium.h>
#include <string.h>

#include "base/text.h"
#include "daemon/daemon.h"
#include "daemon/roles/roles.h"

int main(int argc, char **argv)
{
    struct options options;
    struct error err;

    if (sodium_init() < 0)
        return 1;
    /* A closed log or a limit on file size is an error to handle, not a reason to die. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (argc == 3 && strcmp(argv[1], "--role") == 0)
        return roles_main(argv[2]);
    if (options_parse(argc, argv, &options, &err)) {
        fprintf(stderr, "ovd: %s\nTry 'ovd --help'.\n", text_sanitize(err.message, false));
        return 2;
    }
    if (options.answered)
        return 0;

    if (daemon_run(&options, &err)) {
        fprintf(stderr, "ovd: %s\n", text_sanitize(err.message, false));
        return 1;
    }
    return 0;
}
