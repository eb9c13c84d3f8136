#include "daemon/common/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* Uses fcntl, not flock: a forked child does not inherit the lock, and its holder can be named. */
int lock_open(const char *path, const char *what, struct error *err)
{
    struct flock lock = {.l_type = F_WRLCK};
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);

    if (fd < 0)
        return error_set(err, ERR_SYSTEM, "%s: %m", path);
    if (fcntl(fd, F_SETLK, &lock) == 0)
        return fd;
    if ((errno == EAGAIN || errno == EACCES) && fcntl(fd, F_GETLK, &lock) == 0)
        error_format(err, ERR_SYSTEM, "%s is in use by another daemon (pid %d)", what, lock.l_pid);
    else
        error_format(err, ERR_SYSTEM, "cannot lock %s: %m", path);
    close(fd);
    return ERR_SYSTEM;
}
