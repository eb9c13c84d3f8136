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

char *text_sanitize(char *text, bool multiline)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load_locale);
    locale_t previous = uselocale(utf8);

    for (char *at = text, *end = text + strlen(text); at < end;) {
        wchar_t letter;
        size_t left = (size_t)(end - at);
        size_t length = mbrtowc(&letter, at, left, &(mbstate_t){0});
        bool layout = multiline && (*at == '\n' || *at == '\t');

        if (length > left || letter > LAST_CODE_POINT || (iswcntrl((wint_t)letter) && !layout))
            *at++ = '?';
        else
            at += length;
    }
    uselocale(previous);
    return text;
}

char *text_copy_clean(char *out, size_t size, const char *text)
{
    text_copy(out, size, text);
    return text_sanitize(out, false);
}
