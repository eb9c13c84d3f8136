#include "daemon/roles/sandbox/sandbox.h"

#include <errno.h>
#include <linux/capability.h>
#include <stdint.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/text.h"
#include "daemon/roles/sandbox/landlock.h"
#include "daemon/roles/sandbox/syscall_filter.h"

/* Root's children keep only the capabilities that let them open the files that the daemon can. */
static void drop_capabilities(void)
{
    const uint32_t kept = CAP_TO_MASK(CAP_DAC_OVERRIDE) | CAP_TO_MASK(CAP_DAC_READ_SEARCH);
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};

    syscall(SYS_capget, &header, sets);
    sets[0] = (struct __user_cap_data_struct){sets[0].effective & kept, sets[0].permitted & kept};
    sets[1] = (struct __user_cap_data_struct){0};
    syscall(SYS_capset, &header, sets);
}

/* `result` is that of setting up one feature: a negative errno if that failed. */
static int record(const char *feature, int result, struct sandbox_gaps *gaps, struct error *err)
{
    if (result >= 0) {
        gaps->feature_count++;
        return 0;
    }
    /* These errors are temporary. Any other means that Linux or a container lacks the feature. */
    if (result == -ENOMEM || result == -EMFILE || result == -ENFILE)
        return error_set(err, ERR_SYSTEM, "cannot set up %s: %s", feature, strerror(-result));
    text_append(gaps->text, sizeof gaps->text, "%s%s is not available (%s)",
                *gaps->text ? ", and " : "", feature, strerror(-result));
    return 0;
}

int sandbox_enter(enum sandbox_kind kind, const char *folder, struct sandbox_gaps *gaps,
                  struct error *err)
{
    struct sandbox_gaps found = {0};

    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    if (kind == SANDBOX_HOST_CODE || kind == SANDBOX_COMPILER)
        drop_capabilities();
    if (kind != SANDBOX_STORE) {
        int version = landlock_restrict(folder, kind == SANDBOX_GPU);

        if (record("Landlock", version, &found, err))
            return ERR_SYSTEM;
        if (version >= 0 && version < LANDLOCK_VERSION_WITH_TRUNCATE)
            text_copy(found.text, sizeof found.text,
                      "Landlock cannot stop a file from being truncated before Linux 6.2");
    }
    if (record("seccomp", syscall_filter_load(kind), &found, err))
        return ERR_SYSTEM;
    if (gaps)
        *gaps = found;
    return 0;
}
