#include "kernels/contract/guard_name.h"

#include <ctype.h>
#include <strings.h>
#include <sys/param.h>

/* A name shorter than this is near another only after one slip. */
#define LETTERS_FOR_TWO_SLIPS 7

const char *guard_name_explicit(const char *text)
{
    size_t length = strlen(GUARD_NAME_PREFIX);

    return strncasecmp(text, GUARD_NAME_PREFIX, length) == 0 ? text + length : NULL;
}

const char *guard_name_bare(const char *text)
{
    const char *name = guard_name_explicit(text);

    return name ? name : text;
}

bool guard_name_is_deliberate(const char *text)
{
    return guard_name_explicit(text) || strchr(text, '.');
}

/* Lowers the case, and drops '_' and '-'. Returns the new length. */
static int fold(const char *name, char out[GUARD_NAME_BYTES])
{
    int length = 0;

    for (; *name && length < GUARD_NAME_BYTES - 1; name++) {
        if (*name != '_' && *name != '-')
            out[length++] = (char)tolower((unsigned char)*name);
    }
    out[length] = '\0';
    return length;
}

/* Whether so many insertions, deletions, replacements or swaps of neighbours turn `a` into `b`. */
/* NOLINTNEXTLINE(misc-no-recursion): it goes no deeper than `slips`. */
static bool is_within(const char *a, const char *b, int slips)
{
    while (*a && *a == *b) {
        a++;
        b++;
    }
    if (!*a || !*b)
        return strlen(a) + strlen(b) <= (size_t)slips;
    return slips-- > 0 && (is_within(a + 1, b, slips) || is_within(a, b + 1, slips) ||
                           is_within(a + 1, b + 1, slips) ||
                           (a[0] == b[1] && a[1] == b[0] && is_within(a + 2, b + 2, slips)));
}

bool guard_name_is_near(const char *name, const char *other)
{
    char a[GUARD_NAME_BYTES], b[GUARD_NAME_BYTES];
    int first = fold(name, a), second = fold(other, b);

    return is_within(a, b, MAX(first, second) >= LETTERS_FOR_TWO_SLIPS ? 2 : 1);
}

bool guard_name_resembles_op(const char *name)
{
    for (const struct op *const *op = op_table; *op; op++) {
        size_t length = strlen((*op)->name);

        if (guard_name_is_near(name, (*op)->name) ||
            (strncasecmp(name, (*op)->name, length) == 0 && name[length] == '.'))
            return true;
    }
    return false;
}

int guard_name_suggest(const char *name, struct error *err)
{
    struct error invalid;

    if (!guard_op_check_name(name, &invalid))
        error_format(err, err->code, "%s; for a guard of that name, write " GUARD_NAME_PREFIX "%s",
                     err->message, name);
    return err->code;
}

int guard_name_find_op(const char *text, const struct op **op, struct error *err)
{
    const char *name = guard_name_explicit(text);

    if (name)
        return guard_op_find(name, op, err);
    if (!guard_name_resembles_op(text))
        return guard_op_find_or_native(text, op, err);
    return op_find(text, op, err) ? guard_name_suggest(text, err) : 0;
}
