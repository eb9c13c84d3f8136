#include "daemon/children/descriptors.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

/* Descriptors that are open only briefly: to start a child, refuse a connection or read a file. */
#define TRANSIENT 8

/* The daemon's own share has this many, and an eighth of the rest up to its maximum. */
#define OWN_BASE 24
#define MAX_OWN 1536

#define PER_DEVICE 3
#define MAX_OPERATORS 16
#define MAX_HTTP 32
#define MAX_CODE 4096
#define MAX_LEDGERS_ONLY 64

static unsigned fixed;

void descriptors_count_fixed(int device_count)
{
    DIR *open_files = opendir("/proc/self/fd");

    fixed = PER_DEVICE * (unsigned)device_count;
    for (struct dirent *entry; open_files && (entry = readdir(open_files));)
        fixed += *entry->d_name != '.';
    if (open_files)
        closedir(open_files);
}

static unsigned share(unsigned total, unsigned divisor, unsigned most)
{
    return MAX(1, MIN(total / divisor, most));
}

struct descriptor_shares descriptors_shares(void)
{
    struct rlimit limits;

    getrlimit(RLIMIT_NOFILE, &limits);

    unsigned limit = (unsigned)MIN(limits.rlim_cur, INT_MAX);
    unsigned spare = limit - MIN(fixed, limit);
    unsigned own = MAX(TRANSIENT, share(spare, 2, MIN(OWN_BASE + spare / 8, MAX_OWN)));
    unsigned rest = spare - MIN(own, spare);
    struct descriptor_shares shares = {
        .limit = limit,
        .children = (own - TRANSIENT) / 2,
        .clients = MIN(rest / 4, DESCRIPTORS_MAX_CLIENTS),
        .operators = share(rest, 8, MAX_OPERATORS),
        .http = share(rest, 16, MAX_HTTP),
        .code = share(rest, 8, MAX_CODE),
        .unread = limit / 2,
    };

    shares.first_ledger =
        (int)(fixed + own + shares.clients + shares.operators + shares.http + shares.code);
    shares.first_buffer = shares.first_ledger + (int)share(rest, 16, MAX_LEDGERS_ONLY);
    return shares;
}

int descriptors_keep(int fd, int first, struct error *err)
{
    if (fd >= first)
        return fd;

    int kept = fd < 0 ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, first);
    if (fd >= 0)
        close(fd);
    if (kept >= 0)
        return kept;
    return error_set(err, ERR_LIMIT,
                     "the daemon has too many open files to take another: clients hold all that "
                     "they may of its limit of %u (RLIMIT_NOFILE)",
                     descriptors_shares().limit);
}
