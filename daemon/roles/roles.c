#include "daemon/roles/roles.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"
#include "daemon/offline/offline.h"
#include "daemon/roles/role.h"

int roles_main(const char *name)
{
    static const struct {
        const char *name;
        int (*main)(void);
    } ROLES[] = {{"probe", role_probe},     {"compiler", role_compiler},
                 {"planner", role_planner}, {"executor", role_executor},
                 {"store", role_store},     {"trial", role_trial}};

    if (strcmp(name, "offline") == 0)
        return offline_serve();
    for (size_t i = 0; i < ARRAY_COUNT(ROLES); i++) {
        if (strcmp(name, ROLES[i].name) == 0) {
            role_begin(name);
            /* It may be killed as soon as it has replied, so exit handlers could only half run. */
            _exit(ROLES[i].main());
        }
    }
    fputs("ovd: --role is for the daemon's own use\n", stderr);
    return 2;
}
