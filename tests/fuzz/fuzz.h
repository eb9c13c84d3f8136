/* What every fuzzer needs. A property is an assert, which libFuzzer reports with its input. */
#pragma once

#include <assert.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/error.h"
#include "base/text.h"

/* libFuzzer calls the first once, if it is defined, and the second for each input. */
int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct bytes {
    const uint8_t *data;
    size_t size;
};

/* Takes what comes before the first `separator` off the front, or else everything. */
static inline struct bytes fuzz_take_until(struct bytes *rest, int separator)
{
    const uint8_t *end = memchr(rest->data, separator, rest->size);
    struct bytes part = {rest->data, end ? (size_t)(end - rest->data) : rest->size};
    size_t used = part.size + (end != NULL);

    *rest = (struct bytes){rest->data + used, rest->size - used};
    return part;
}

/* A copy with a NUL after it and no more, so that ASan sees an overrun. The caller frees it. */
static inline char *fuzz_text(struct bytes bytes)
{
    return memcpy(alloc_zeroed(bytes.size + 1, 1), bytes.data, bytes.size);
}

static inline bool fuzz_is_printable(const char *text)
{
    char *clean = text_sanitize(alloc_string(text), false);
    bool same = strcmp(clean, text) == 0;

    free(clean);
    return same;
}

/* A refusal gives its code both ways, and a message that begins with `subject`. */
static inline void fuzz_check_refusal(int rc, const struct error *err, const char *subject)
{
    assert(rc < 0 && rc == err->code);
    assert(strncmp(err->message, subject, strlen(subject)) == 0 && err->message[strlen(subject)]);
}
