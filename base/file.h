/* Whole files and folders. These calls block, so the supervisor's loop hands them to a thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

#include "base/error.h"

/*
 * Reads a regular file of at most `limit` bytes. The caller frees *data, which has a NUL after
 * its last byte. ERR_NOT_FOUND if there is no such file. Messages begin with the path.
 */
int file_read(const char *path, size_t limit, char **data, size_t *size, struct error *err);

/* Writes all of `data`. Returns 0, or -1 with errno set. */
int file_write_all(int fd, const void *data, size_t size);

/* Creates or replaces a file. Readers see the old contents or the new, never a part. */
int file_replace(const char *path, const void *data, size_t size, struct error *err);

/* A sealed memfd that holds `data`. Returns the descriptor, or a negative code. */
int file_from_memory(const void *data, size_t size, struct error *err);

/* A memfd of zeros that cannot shrink, so that mapping it is safe. The same result. */
int file_of_zeros(uint64_t size, struct error *err);

/* Checks that another process's descriptor is such a memfd, and gives its size. */
int file_check_memfd(int fd, uint64_t *size, struct error *err);

/* Whether `path` itself, with no link followed, still names that file, given by status or open. */
bool file_is_at(const char *path, const struct stat *file);
bool file_is_open_at(const char *path, int fd);

/* Like mkdir -p. The last folder gets `mode`, and any above it 0755. */
int file_make_folders(const char *path, unsigned mode, struct error *err);

/* Like rm -rf. Follows no symbolic link. */
void file_remove_tree(const char *path);

/* `relative` joined to the folder that holds this program. The caller frees it. */
char *file_beside_program(const char *relative);
