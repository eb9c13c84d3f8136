/* Writes a file that the user named, by renaming a temporary file once that is complete. */
#pragma once

#include <stdio.h>

#include "base/error.h"

/* Writes the contents, and need not check its writes. If it fails, the old file stays as it was. */
typedef int output_file_contents(FILE *stream, void *context, struct error *err);

int output_file_write(const char *path, output_file_contents *contents, void *context,
                      struct error *err);
