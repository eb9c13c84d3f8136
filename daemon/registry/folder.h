/* The entries of a folder that are neither hidden nor an editor's backups, sorted by name. */
#pragma once

#include <dirent.h>

#include "base/error.h"

struct folder {
    char *path; /* absolute, with no symbolic link in it */
    struct dirent **entries;
    int count;
};

/* The folder needs closing even if this fails. */
int folder_open(struct folder *folder, const char *path, struct error *err);
void folder_close(struct folder *folder);
