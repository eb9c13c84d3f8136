#include "base/text.h"

#include <locale.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#define LAST_CODE_POINT 0x10ffff

void text_copy(char *out, size_t size, const char *text)
{
    size_t length = strnlen(text, size - 1);

    memmove(out, text, length);
    out[length] = '\0';
}

void text_append(char *out, size_t size, const char *format, ...)
{
    size_t used = strlen(out);
    va_list args;

    va_start(args, format);
    vsnprintf(out + used, size - used, format, args);
    va_end(args);
}

void text_append_item(char *list, size_t size, const char *item)
{
    text_append(list, size, "%s%s", *list ? ", " : "", item);
}

static locale_t utf8;

static void load_locale(void)
{
    utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);
}

/* The length of the longest prefix of `text` that is safe to show. */
static size_t clean_length(const char *text, size_t size, bool multiline)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    size_t at = 0;

    pthread_once(&once, load_locale);
    locale_t previous = uselocale(utf8);

    while (at < size) {
        wchar_t letter;
        size_t length = mbrtowc(&letter, text + at, size - at, &(mbstate_t){0});
        bool layout = multiline && (text[at] == '\n' || text[at] == '\t');

        if (length > size - at || letter > LAST_CODE_POINT || (iswcntrl((wint_t)letter) && !layout))
            break;
        at += length;
    }
    uselocale(previous);
    return at;
}

char *text_sanitize(char *text, bool multiline)
{
    for (size_t at = 0, size = strlen(text); at < size;) {
        at += clean_length(text + at, size - at, multiline);
        if (at < size)
            text[at++] = '?';
    }
    return text;
}

bool text_is_clean(const char *text, bool multiline)
{
    size_t size = strlen(text);

    return clean_length(text, size, multiline) == size;
}

char *text_copy_clean(char *out, size_t size, const char *text)
{
    text_copy(out, size, text);
    return text_sanitize(out, false);
}

size_t text_byte_order_mark_size(const char *text)
{
    size_t size = strlen(BYTE_ORDER_MARK);

    return strncmp(text, BYTE_ORDER_MARK, size) == 0 ? size : 0;
}
