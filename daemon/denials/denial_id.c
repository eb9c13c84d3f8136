#include "daemon/denials/denial_id.h"

#include <stdlib.h>

#include "daemon/common/digest.h"

void denial_id_group(const char *first, const char *second, char prefix[DENIAL_GROUP_DIGITS + 1])
{
    digest_texts((const char *[]){first, second, NULL}, prefix, DENIAL_GROUP_DIGITS + 1);
}

void denial_id_make(const char *first, const char *second, const char *key, char id[STORE_ID_BYTES])
{
    denial_id_group(first, second, id);
    digest_texts((const char *[]){first, second, key, NULL}, id + DENIAL_GROUP_DIGITS,
                 STORE_ID_BYTES - DENIAL_GROUP_DIGITS);
}

void denial_id_next(char id[STORE_ID_BYTES])
{
    char *suffix = id + DENIAL_GROUP_DIGITS;

    snprintf(suffix, STORE_ID_BYTES - DENIAL_GROUP_DIGITS, "%08x",
             (unsigned)strtoul(suffix, NULL, 16) + 1);
}
