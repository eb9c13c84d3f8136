/*
 * What an exam needs of a back end, besides launching. Addresses are the device's, and work is done
 * in order. A failure is kept for `trouble`, and makes every later answer meaningless.
 */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "daemon/roles/backend/check_kernels.h"

/* The unit in which memory is mapped. */
#define PAGE_BYTES (UINT64_C(2) << 20)

/* Memory that has no address yet. */
struct pages {
    uint64_t handle;
    uint64_t bytes; /* 0 if there is none */
};

struct instruments {
    uint64_t small_bytes; /* tensors up to this size are quick enough for many rounds */
    uint64_t (*free_bytes)(void);
    char *(*allocate)(uint64_t bytes); /* NULL if there is no room */
    void (*release)(char *address, uint64_t bytes);

    /* Pages last until they have been dropped, and every range that maps them is given back. */
    struct pages (*create)(uint64_t bytes);
    void (*drop)(struct pages pages);
    char *(*reserve)(uint64_t bytes); /* addresses alone; NULL if there are none */
    bool (*map)(char *address, struct pages pages, uint64_t repeats);
    void (*unreserve)(char *address, uint64_t bytes);

    void (*set)(void *to, int byte, uint64_t bytes);
    /* Either end may be in this process's own memory. Returns once the bytes have arrived. */
    void (*move)(void *to, const void *from, uint64_t bytes);
    void (*paint)(const struct stroke *stroke, void *data);
    void (*digest)(const struct regions *regions, struct digests *digests);
    /* Sets the flag of each row that has a doubtful tile, and says whether any has. */
    bool (*screen)(const struct screening *screening);

    /* Starts a neighbour on a pasture of PASTURE_BYTE. It may leave by itself after `life_us`. */
    void (*crowd)(struct region pasture, double life_us);
    /* Ends it. False if it found its own data changed. */
    bool (*disperse)(void);

    /* Waits for the work so far. */
    int (*trouble)(struct error *err);
};

extern const struct instruments instruments_host, instruments_cuda;
