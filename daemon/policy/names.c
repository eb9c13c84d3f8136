#include "daemon/policy/names.h"

#include <ctype.h>
#include <errno.h>
#include <pwd.h>
#include <sodium.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"
#include "base/units.h"
#include "daemon/yaml/document.h"

#define FIRST_HASH (INT64_C(1) << 62)
#define UUID_NAME_BYTES 40
#define PASSWD_ENTRY_BYTES 16384

static int64_t number_or_hash(const char *text)
{
    static const unsigned char KEY[crypto_shorthash_KEYBYTES];
    char lower[DOCUMENT_SCALAR_BYTES + 1];
    struct error ignored;
    uint64_t hash;
    int64_t number;

    if (!units_parse_count(text, &number, &ignored))
        return number;
    text_copy(lower, sizeof lower, text);
    for (char *at = lower; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    crypto_shorthash((unsigned char *)&hash, (const unsigned char *)lower, strlen(lower), KEY);
    return FIRST_HASH + (int64_t)(hash >> 3);
}

bool names_is_uid(int64_t user)
{
    return user < (uid_t)-1;
}

int names_user(const char *text, int64_t *user, struct error *err)
{
    char strings[PASSWD_ENTRY_BYTES];
    struct passwd entry, *found = NULL;

    *user = number_or_hash(text);

    int code = names_is_uid(*user) ? 0 : getpwnam_r(text, &entry, strings, sizeof strings, &found);
    if (code && code != ENOENT && code != ESRCH)
        return error_set(err, ERR_SYSTEM, "cannot look up '%.80s': %s", text, strerror(code));
    if (found)
        *user = found->pw_uid;
    return 0;
}

/* nvidia-smi writes a MIG instance's UUID with "MIG-" in place of "GPU-". */
static bool is_uuid(const char *text)
{
    return strncasecmp(text, "GPU-", 4) == 0 || strncasecmp(text, "MIG-", 4) == 0;
}

int64_t names_device(const char *text)
{
    return number_or_hash(is_uuid(text) ? text + 3 : text);
}

int names_check_device(const char *text, struct error *err)
{
    if (is_uuid(text) && strlen(text) != UUID_NAME_BYTES)
        return error_set(err, ERR_INVALID,
                         "'%.80s' is not a whole UUID, as `ovctl status` shows it", text);
    return 0;
}
