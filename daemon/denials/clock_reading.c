#include "daemon/denials/clock_reading.h"

#include <stdio.h>
#include <time.h>

#define BOOT_ID_PATH "/proc/sys/kernel/random/boot_id"

static const char *boot_id(void)
{
    static char id[40];

    if (!*id) {
        FILE *file = fopen(BOOT_ID_PATH, "re");

        /*
         * Without the kernel's id, make up a unique one. After a restart, timed denials then expire
         * by the date alone.
         */
        if (!file || fscanf(file, "%39s", id) != 1)
            snprintf(id, sizeof id, "started at %lld", (long long)time(NULL));
        if (file)
            fclose(file);
    }
    return id;
}

struct clock_reading clock_reading_now(void)
{
    struct timespec uptime;

    clock_gettime(CLOCK_BOOTTIME, &uptime);
    return (struct clock_reading){time(NULL), uptime.tv_sec, boot_id()};
}
