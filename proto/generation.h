/*
 * The two places where a daemon shows its generation: a lease is void under any other number. Both
 * layouts are part of the wire protocol, in the machine's byte order.
 */
#pragma once

#include <linux/futex.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/stat.h>

/*
 * The file beside the socket, with this after its name, holds one uint64_t. Each daemon carries on
 * with it, so it is how a client learns of the next one. It can be truncated under a mapping.
 */
#define GENERATION_SUFFIX ".generation"

/* A sealed memfd, which is safe to map, and which only the daemon that made it writes. */
struct generation_page {
    _Atomic uint64_t number;
    _Atomic uint64_t file_ctime_ns; /* tells the file from an old copy that was put back */
    _Atomic uint32_t owner; /* a robust futex: no bit of FUTEX_TID_MASK outlasts the daemon */
};

static inline uint64_t generation_ctime_ns(const struct stat *file)
{
    return (uint64_t)file->st_ctim.tv_sec * 1000000000 + (uint64_t)file->st_ctim.tv_nsec;
}

/*
 * A daemon accepts no connection for this long after it has written the file. So a client whose
 * daemon has gone misses no denial if it reads the file this often.
 */
#define GENERATION_HANDOVER_MS 5
