/*
 * safetensors files: an 8-byte little-endian length, a JSON header of that length, and the
 * tensors' bytes, row-major and back to back. Every message begins with the file's path.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/array.h"
#include "base/error.h"
#include "ovd_override.h"

#define SAFETENSORS_LENGTH_BYTES 8
#define SAFETENSORS_HEADER_LIMIT_BYTES 100000000 /* the format's own */

struct safetensors_entry {
    char *name;
    int dtype;
    struct ovd_layout layout; /* contiguous, and checked */
    uint64_t begin, end;      /* bytes, from the end of the header */
};

struct safetensors_file {
    const char *path; /* the caller's */
    int fd;
    uint64_t data_start;
    struct safetensors_entry *entries; /* in the order of their data */
    size_t count;
};

/* Reads and checks the header alone. The caller closes the file, whatever the result. */
int safetensors_open(const char *path, struct safetensors_file *file, struct error *err);
void safetensors_close(struct safetensors_file *file);

/* Copies an entry's bytes, so their alignment in the file does not matter. */
int safetensors_read(const struct safetensors_file *file, const struct safetensors_entry *entry,
                     void *data, struct error *err);

struct safetensors_tensor {
    const struct ovd_operand *operand; /* contiguous */
    const void *data;
};

/* Creates or replaces a file: after a failure, what was there is untouched. Reorders `tensors`. */
int safetensors_write(const char *path, struct safetensors_tensor *tensors, size_t count,
                      struct error *err);

/* The format's name for a dtype, or NULL for a number that is no dtype. */
static inline const char *safetensors_dtype_name(int dtype)
{
    static const char *const NAMES[] = {[OVD_F32] = "F32",
                                        [OVD_F16] = "F16",
                                        [OVD_BF16] = "BF16",
                                        [OVD_I32] = "I32",
                                        [OVD_E4M3] = "F8_E4M3"};

    return dtype < (int)ARRAY_COUNT(NAMES) ? NAMES[dtype] : NULL;
}
