/*
 * The headers that a CUDA kernel may include besides its override's files and ovd's public ones:
 * stand-ins for the C library's, and the CUDA toolkit's own.
 */
#pragma once

#include <limits.h>

#include "base/error.h"
#include "daemon/children/headers.h"
#include "daemon/common/digest.h"

#define CUDA_HEADERS_STANDARD_COUNT 22

struct cuda_toolkit {
    int major, minor;       /* NVRTC's version */
    char library[PATH_MAX]; /* NVRTC's own file */
    char folder[PATH_MAX];  /* of the headers; empty if they are not installed */
};

/* `index` is below CUDA_HEADERS_STANDARD_COUNT. */
struct public_header cuda_headers_standard(int index);

/* Looks beside NVRTC's library for headers of its version. Those of another may not compile. */
void cuda_headers_find(const char *library, int major, int minor, struct cuda_toolkit *toolkit);

/* A hash that changes when the stand-ins or the toolkit's headers do. */
void cuda_headers_identify(const struct cuda_toolkit *toolkit, char identity[DIGEST_TEXT_BYTES]);

/*
 * Fails with ERR_UNSUPPORTED, and says what to install, if NVRTC's log shows that the compile
 * stopped at a header of the toolkit which this machine lacks.
 */
int cuda_headers_blame_machine(const struct cuda_toolkit *toolkit, const char *log,
                               struct error *err);
