#include "client/ovctl/files/output_file.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"

struct output {
    const char *path;
    output_file_contents *contents;
    void *context;
};

static int failure(const struct output *output, struct error *err)
{
    return error_set(err, ERR_SYSTEM, "%s: cannot write: %m", output->path);
}

/* Takes the descriptor, which is negative if it could not be opened. */
static int fill(const struct output *output, int fd, bool sync, struct error *err)
{
    FILE *stream = fd < 0 ? NULL : fdopen(fd, "w");

    if (!stream)
        return failure(output, err);

    int rc = output->contents(stream, output->context, err);
    if (!rc && (fflush(stream) || ferror(stream) || (sync && fsync(fd))))
        rc = failure(output, err);
    fclose(stream);
    return rc;
}

static int replace(const struct output *output, mode_t mode, struct error *err)
{
    /* A symbolic link stays, and the file behind it is replaced. */
    char *resolved = realpath(output->path, NULL);
    const char *target = resolved ? resolved : output->path;
    char *folder = alloc_string(target);
    char *temporary = alloc_format("%s/.ovctl-XXXXXX", dirname(folder));
    int fd = mkostemp(temporary, O_CLOEXEC), rc = fill(output, fd, true, err);

    if (!rc && (chmod(temporary, mode) || rename(temporary, target)))
        rc = failure(output, err);
    if (rc && fd >= 0)
        unlink(temporary);
    free(temporary);
    free(folder);
    free(resolved);
    return rc;
}

static mode_t new_file_mode(void)
{
    mode_t mask = umask(0);

    umask(mask);
    return DEFFILEMODE & ~mask;
}

int output_file_write(const char *path, output_file_contents *contents, void *context,
                      struct error *err)
{
    struct output output = {path, contents, context};
    struct stat old;

    if (stat(path, &old))
        return replace(&output, new_file_mode(), err);
    /* A rename would destroy /dev/null, or a pipe. */
    if (!S_ISREG(old.st_mode))
        return fill(&output, open(path, O_WRONLY | O_CLOEXEC), false, err);
    if (access(path, W_OK))
        return failure(&output, err);
    return replace(&output, old.st_mode & ACCESSPERMS, err);
}
