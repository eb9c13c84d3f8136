/* One binary is the supervisor and, given --role, each of its children. */
#include <signal.h>
#include <sodium.h>
#include <string.h>

#include "base/array.h"
#include "base/text.h"
#include "daemon/child/role.h"
#include "daemon/offline/offline.h"
#include "daemon/supervisor/daemon.h"

static int play_role(const char *name)
{
    static const struct {
        const char *name;
        int (*main)(void);
    } ROLES[] = {{"probe", role_probe},
                 {"compiler", role_compiler},
                 {"planner", role_planner},
                 {"executor", role_executor}};

    if (strcmp(name, "offline") == 0)
        return offline_serve();
    for (size_t i = 0; i < ARRAY_COUNT(ROLES); i++) {
        if (strcmp(name, ROLES[i].name) == 0) {
            role_begin(name);
            return ROLES[i].main();
        }
    }
    fputs("ovd: --role is for the daemon's own use\n", stderr);
    return 2;
}

int main(int argc, char **argv)
{
    struct options options;
    struct error err;

    if (sodium_init() < 0)
        return 1;
    if (argc == 3 && strcmp(argv[1], "--role") == 0)
        return play_role(argv[2]);
    if (options_parse(argc, argv, &options, &err)) {
        fprintf(stderr, "ovd: %s\nTry 'ovd --help'.\n", text_sanitize(err.message, false));
        return 2;
    }
    if (options.answered)
        return 0;

    /* A closed log or a limit on file size is an error to handle, not a reason to die. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (daemon_run(&options, &err)) {
        fprintf(stderr, "ovd: %s\n", text_sanitize(err.message, false));
        return 1;
    }
    return 0;
}
