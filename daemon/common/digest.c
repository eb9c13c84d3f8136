#include "daemon/common/digest.h"

#include <endian.h>
#include <string.h>

#include "base/text.h"

#define DIGEST_BYTES (DIGEST_TEXT_BYTES / 2)

void digest_begin(struct digest *digest)
{
    crypto_generichash_init(&digest->state, NULL, 0, DIGEST_BYTES);
}

void digest_add(struct digest *digest, const void *data, size_t size)
{
    uint64_t length = htole64(size);

    crypto_generichash_update(&digest->state, (const unsigned char *)&length, sizeof length);
    crypto_generichash_update(&digest->state, data, size);
}

void digest_add_text(struct digest *digest, const char *text)
{
    digest_add(digest, text, strlen(text));
}

void digest_end(struct digest *digest, char out[DIGEST_TEXT_BYTES])
{
    unsigned char bytes[DIGEST_BYTES];

    crypto_generichash_final(&digest->state, bytes, sizeof bytes);
    sodium_bin2hex(out, DIGEST_TEXT_BYTES, bytes, sizeof bytes);
}

void digest_texts(const char *const *texts, char *out, size_t size)
{
    char hash[DIGEST_TEXT_BYTES];
    struct digest digest;

    digest_begin(&digest);
    for (; *texts; texts++)
        digest_add_text(&digest, *texts);
    digest_end(&digest, hash);
    text_copy(out, size, hash);
}
