/*
 * The operations on device memory that a checked run needs from a back end. Addresses are the
 * device's, and operations take effect in order. Most return no error: the first failure is kept
 * for `synchronize` to report, and makes every later answer meaningless.
 */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "daemon/roles/backend/check_kernels.h"

/* The unit in which memory is mapped. */
#define PAGE_BYTES (UINT64_C(2) << 20)

/*
 * The unmapped addresses on each side of a reserved range. An index that wraps at 32 bits, into
 * elements of 4 bytes, lands among them.
 */
#define UNMAPPED_BYTES (UINT64_C(17) << 30)

/* Physical memory that has no address yet. */
struct pages {
    uint64_t handle;
    uint64_t bytes; /* 0 if there is none */
};

struct primitives {
    uint64_t granule_bytes; /* the unit of `allocate`, which divides PAGE_BYTES */
    uint64_t (*free_bytes)(void);
    /* Reserves a range, and gives it memory of its own. NULL if there is no room. */
    char *(*allocate)(uint64_t bytes);

    /* Pages are freed once they are released, and every range that maps them is unreserved. */
    struct pages (*create_pages)(uint64_t bytes);
    void (*release_pages)(struct pages pages);
    /* Addresses to map pages at, with UNMAPPED_BYTES on each side. NULL on failure. */
    char *(*reserve)(uint64_t bytes);
    bool (*map)(char *address, struct pages pages, uint64_t repeats);
    void (*unreserve)(char *address, uint64_t bytes);

    void (*set)(void *to, int byte, uint64_t bytes);
    /* Either end may be in host memory. Returns once the bytes have arrived. */
    void (*copy)(void *to, const void *from, uint64_t bytes);
    /* Both ends are on the device, so it need not wait. */
    void (*copy_within)(void *to, const void *from, uint64_t bytes);
    void (*fill)(const struct fill_pattern *pattern, void *data);
    void (*digest)(const struct regions *regions, struct digests *digests);
    /* Adds each row's kinds of difference to its flag. */
    struct differences (*compare)(const struct comparison *comparison);

    /*
     * Starts the neighbour: other work on the device, which keeps checking and rewriting `memory`.
     * That must be full of NEIGHBOUR_BYTE. The neighbour may stop by itself after `limit_us`.
     */
    void (*start_neighbour)(struct region memory, double limit_us);
    /* Stops the neighbour. False if it found its memory changed. */
    bool (*stop_neighbour)(void);

    /* Waits for all operations so far, and returns the first failure. */
    int (*synchronize)(struct error *err);
};
