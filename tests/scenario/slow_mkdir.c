/* Preloaded, it makes the mkdir of jobs/ wait until the FIFO $SLOW_MKDIR_GATE has been closed. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int mkdir(const char *path, mode_t mode)
{
    const char *gate = getenv("SLOW_MKDIR_GATE"), *name = strrchr(path, '/');
    int fd = gate && name && strcmp(name, "/jobs") == 0 ? open(gate, O_RDONLY | O_CLOEXEC) : -1;
    char byte;

    if (fd >= 0) {
        (void)!read(fd, &byte, 1);
        close(fd);
    }
    return mkdirat(AT_FDCWD, path, mode);
}
