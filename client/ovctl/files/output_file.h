/* Writing a file that the user named. It is made beside its place, and renamed once it is whole. */
#pragma once

#include <stdio.h>

#include "base/error.h"

/* It need not check its writes. If it fails, what was at the path stays. */
typedef int output_contents(FILE *stream, void *context, struct error *err);

int output_write(const char *path, output_contents *contents, void *context, struct error *err);
