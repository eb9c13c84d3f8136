/*
 * A BLAKE2b hash of a list of parts. Each part's length is hashed too, so ("ab", "c") differs from
 * ("a", "bc").
 */
#pragma once

#include <sodium.h>

#define DIGEST_TEXT_BYTES 33

struct digest {
    crypto_generichash_state state;
};

void digest_begin(struct digest *digest);
void digest_add(struct digest *digest, const void *data, size_t size);
void digest_add_text(struct digest *digest, const char *text);

/* Writes 32 hex digits and a NUL. */
void digest_end(struct digest *digest, char out[DIGEST_TEXT_BYTES]);

/* Hashes a NULL-terminated list of strings, and truncates the hex digits to fit `size`. */
void digest_texts(const char *const *texts, char *out, size_t size);
