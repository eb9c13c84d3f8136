/* A prebuilt override's cubin or fatbin: the images in it, and which one a GPU can use. */
#pragma once

#include <stddef.h>

#include "base/error.h"
#include "daemon/common/failure.h"

#define BINARY_MAX_IMAGES 64

struct override;

enum binary_packing { BINARY_PLAIN, BINARY_LZ4, BINARY_ZSTD };

/* Code for one architecture. */
struct binary_image {
    bool ptx;
    int sm;
    const char *suffix; /* "a" for that GPU alone, "f" for its family, or "" */
    enum binary_packing packing;
    const char *data; /* within the file's bytes */
    size_t size, unpacked_size;
};

struct binary {
    struct binary_image images[BINARY_MAX_IMAGES];
    size_t count;
};

/* Whether the data starts with the magic number of a cubin or a fatbin. */
bool binary_has_magic(const char *data, size_t size);

/* Borrows `data`. Fails with ERR_INVALID, and a message for the caller to put after a file name. */
int binary_parse(struct binary *binary, const char *data, size_t size, struct error *err);

/* The newest machine code that the GPU runs, or else the newest PTX that fits it, or NULL. */
const struct binary_image *binary_choose(const struct binary *binary, int sm);

/* Whether the override is prebuilt and has no image for this GPU. If so, fills in `failure`. */
bool binary_refuses(const struct override *override, int sm, bool allow_ptx,
                    struct failure *failure);
