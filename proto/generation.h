/*
 * The generation is a number that the daemon changes to revoke all leases: a lease is valid only
 * while the number is the one that came with it. The daemon publishes it in a file and in a page of
 * shared memory. Both layouts are part of the wire protocol, in the machine's byte order.
 */
#pragma once

#include <linux/futex.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/stat.h>

/*
 * The file's path is the socket's with this suffix, and it holds one uint64_t. Each daemon reuses
 * the file, so it tells a client that a new daemon has started. Someone may truncate it, and a
 * mapping of it then raises SIGBUS.
 */
#define GENERATION_SUFFIX ".generation"

/* The page is a sealed memfd, so it is safe to map. Only the daemon that made it writes to it. */
struct generation_page {
    _Atomic uint64_t number;
    _Atomic uint64_t file_ctime_ns; /* the file's ctime, to detect an old copy put in its place */
    _Atomic uint32_t owner; /* a robust futex: its FUTEX_TID_MASK bits clear when the daemon ends */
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
