/*
 * Steps the wall clock of the process that preloads it, by the seconds in the file that
 * $OVD_TEST_CLOCK names. The file holds two int64_t: that step, and one for CLOCK_BOOTTIME.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *steps;

__attribute__((constructor)) static void map_steps(void)
{
    const char *path = getenv("OVD_TEST_CLOCK");
    int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;

    /* The daemon's children keep the true date, by which the GPU's driver times some waits. */
    if (strcmp(program_invocation_short_name, "ovd") == 0)
        unsetenv("LD_PRELOAD");
    if (fd < 0)
        return;

    void *mapped = mmap(NULL, 2 * sizeof *steps, PROT_READ, MAP_SHARED, fd, 0);
    steps = mapped == MAP_FAILED ? NULL : mapped;
    close(fd);
}

#pragma GCC visibility push(default)
/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved. */
int clock_gettime(clockid_t clock, struct timespec *now)
{
    int rc = (int)syscall(SYS_clock_gettime, clock, now);

    if (!rc && steps && (clock == CLOCK_REALTIME || clock == CLOCK_BOOTTIME))
        now->tv_sec += steps[clock == CLOCK_BOOTTIME];
    return rc;
}

time_t time(time_t *out)
{
    struct timespec now = {0};

    clock_gettime(CLOCK_REALTIME, &now);
    if (out)
        *out = now.tv_sec;
    return now.tv_sec;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
#pragma GCC visibility pop
