#include "client/ovctl/commands/users.h"

#include <pwd.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"
#include "base/units.h"

char *users_operator(void)
{
    static char name[64];
    const struct passwd *user = getpwuid(geteuid());
    const char *sudoer = getenv("SUDO_USER");

    return text_copy_clean(name, sizeof name, sudoer ? sudoer : user ? user->pw_name : "");
}

int users_ask_as(const struct cli *cli, Ovd__Explain *question, struct error *err)
{
    const char *name = cli->options[OPTION_USER];
    int64_t uid;

    if (!name)
        return 0;
    if (units_parse_count(name, &uid, err) || uid >= (uid_t)-1) {
        const struct passwd *user = getpwnam(name);

        if (!user)
            return error_set(err, ERR_USAGE, "--user: there is no user '%.80s'", name);
        uid = user->pw_uid;
    }
    question->user_case = OVD__EXPLAIN__USER_UID;
    question->uid = (uint32_t)uid;
    return 0;
}
