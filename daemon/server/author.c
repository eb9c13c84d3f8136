#include "daemon/server/author.h"

#include "base/text.h"

char *author_describe(const struct client *client, const char *name, char out[AUTHOR_BYTES])
{
    snprintf(out, AUTHOR_BYTES, *name ? "%.64s (uid %u)" : "%suid %u", name, client->peer.uid);
    return text_sanitize(out, false);
}
