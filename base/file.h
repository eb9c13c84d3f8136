/* Files, folders and memfds. These calls block, so the supervisor runs them on a worker thread. */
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

/* Makes a sealed memfd that holds `data`. Returns the descriptor, or a negative code. */
int file_from_memory(const void *data, size_t size, struct error *err);

/*
 * Makes a zeroed memfd that cannot shrink, so that a mapping of it never raises SIGBUS. Returns the
 * descriptor, or a negative code.
 */
int file_of_zeros(uint64_t size, struct error *err);

/* Checks that a descriptor from another process is a memfd that cannot shrink. Sets *size. */
int file_check_memfd(int fd, uint64_t *size, struct error *err);

/* Whether `path` still names the file that `file` or `fd` refers to. A link is not followed. */
bool file_is_at(const char *path, const struct stat *file);
bool file_is_open_at(const char *path, int fd);

/* Like mkdir -p. The last folder gets `mode`, and any above it 0755. */
int file_make_folders(const char *path, unsigned mode, struct error *err);

/* Like rm -rf. Follows no symbolic link. */
void file_remove_tree(const char *path);

/* `relative` joined to the folder that holds this program. The caller frees it. */
char *file_beside_program(const char *relative);

/* $variable/rest, else ~/fallback/rest. NULL for a user with no home. The caller frees it. */
char *file_of_user(const char *variable, const char *fallback, const char *rest);

/* The same, for the daemon's default state folder. */
char *file_of_user_state(void);
