#include "daemon/roles/sandbox/landlock.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/landlock.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* These are newer than the kernel headers that ovd may be built with. */
#define ACCESS_REFER (UINT64_C(1) << 13)
#define ACCESS_TRUNCATE (UINT64_C(1) << 14)
#define SCOPE_SIGNAL (UINT64_C(1) << 1)
#define VERSION_WITH_REFER 2
#define VERSION_WITH_SCOPES 6

struct ruleset_attributes {
    uint64_t file_access, network_access, scopes;
};

/* Every way of changing files that this version of Landlock can forbid. */
static uint64_t write_access(long version)
{
    return LANDLOCK_ACCESS_FS_WRITE_FILE | LANDLOCK_ACCESS_FS_REMOVE_DIR |
           LANDLOCK_ACCESS_FS_REMOVE_FILE | LANDLOCK_ACCESS_FS_MAKE_CHAR |
           LANDLOCK_ACCESS_FS_MAKE_DIR | LANDLOCK_ACCESS_FS_MAKE_REG |
           LANDLOCK_ACCESS_FS_MAKE_SOCK | LANDLOCK_ACCESS_FS_MAKE_FIFO |
           LANDLOCK_ACCESS_FS_MAKE_BLOCK | LANDLOCK_ACCESS_FS_MAKE_SYM |
           (version >= VERSION_WITH_REFER ? ACCESS_REFER : 0) |
           (version >= LANDLOCK_VERSION_WITH_TRUNCATE ? ACCESS_TRUNCATE : 0);
}

/*
 * Returns 0 or a negative errno. A path that cannot be reached needs no rule. Neither does a file
 * that stands where a folder should, and Landlock would refuse to give it a folder's rights.
 */
static int allow(int ruleset, const char *path, uint64_t access)
{
    int only_folder = access & LANDLOCK_ACCESS_FS_MAKE_REG ? O_DIRECTORY : 0;
    struct landlock_path_beneath_attr rule = {access, open(path, O_PATH | O_CLOEXEC | only_folder)};

    if (rule.parent_fd < 0)
        return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? -errno : 0;

    int rc =
        syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0) ? -errno : 0;
    close(rule.parent_fd);
    return rc;
}

static int allow_driver(int ruleset, uint64_t access)
{
    const char *mps_pipes = getenv("CUDA_MPS_PIPE_DIRECTORY");
    /* The driver names its threads by writing to /proc/self/task, and fails if it cannot. */
    int rc = allow(ruleset, "/proc", access);

    if (!rc)
        rc = allow(ruleset, "/dev", access);
    return rc ? rc : allow(ruleset, mps_pipes ? mps_pipes : "/tmp/nvidia-mps", access);
}

/* Without this, a sanitizer could not write its report of a bug in a child. */
static void allow_sanitizer_reports(int ruleset, uint64_t access)
{
#ifdef __SANITIZE_ADDRESS__
    const char *options = getenv("ASAN_OPTIONS");
    char path[256];

    if (options && sscanf(options, "log_path=%255[^:]", path) == 1)
        allow(ruleset, dirname(path), access);
#else
    (void)ruleset;
    (void)access;
#endif
}

int landlock_restrict(const char *folder, bool uses_gpu)
{
    long version = syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);

    if (version < 0)
        return -errno;

    /* An older kernel accepts the longer struct as long as the fields that it lacks are zero. */
    struct ruleset_attributes attributes = {
        .file_access = write_access(version),
        .scopes = version >= VERSION_WITH_SCOPES ? SCOPE_SIGNAL : 0,
    };
    int ruleset = (int)syscall(SYS_landlock_create_ruleset, &attributes, sizeof attributes, 0);
    if (ruleset < 0)
        return -errno;

    allow_sanitizer_reports(ruleset, attributes.file_access);
    int rc = allow(ruleset, "/dev/null",
                   attributes.file_access & (LANDLOCK_ACCESS_FS_WRITE_FILE | ACCESS_TRUNCATE));
    if (!rc && folder)
        rc = allow(ruleset, folder, attributes.file_access);
    if (!rc && uses_gpu)
        rc = allow_driver(ruleset, attributes.file_access);
    if (!rc && syscall(SYS_landlock_restrict_self, ruleset, 0))
        rc = -errno;
    close(ruleset);
    return rc ? rc : (int)version;
}
