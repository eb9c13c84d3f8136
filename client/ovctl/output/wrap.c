#include "client/ovctl/output/wrap.h"

#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <sys/ioctl.h>
#include <wchar.h>

#define DEFAULT_COLUMNS 80
#define MIN_COLUMNS 20
/* Text that would have less room than this beside its lead goes under it, at SHORT_INDENT. */
#define MIN_ROOM_COLUMNS 32
#define SHORT_INDENT 4
#define CONTINUATION " \\"

struct line {
    FILE *stream;
    int limit, indent, column;
};

int wrap_limit(FILE *stream)
{
    struct winsize size;
    int write_error = errno; /* whoever closes the stream may still have to report it */
    bool is_terminal = ioctl(fileno(stream), TIOCGWINSZ, &size) == 0;

    errno = write_error;
    if (!is_terminal)
        return WRAP_UNLIMITED;
    if (!size.ws_col)
        return DEFAULT_COLUMNS;
    return size.ws_col < MIN_COLUMNS ? MIN_COLUMNS : size.ws_col;
}

/*
 * Returns the first character's length in bytes, and sets its *width. A character that the C
 * library does not know counts as wide.
 */
static size_t measure_character(const char *text, size_t size, int *width)
{
    wchar_t character;
    size_t bytes = mbrtowc(&character, text, size, &(mbstate_t){0});

    *width = 1;
    if (bytes > size)
        return 1;
    *width = wcwidth(character) < 0 ? 2 : wcwidth(character);
    return bytes;
}

static int measure(const char *text, size_t size)
{
    int total = 0, width;

    for (size_t at = 0; at < size; total += width)
        at += measure_character(text + at, size - at, &width);
    return total;
}

int wrap_width(const char *text)
{
    return measure(text, strlen(text));
}

static bool is_key(const char *word)
{
    size_t name = strspn(word, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");

    return name && word[name] == '=';
}

static void break_line(struct line *line, const char *ending, int indent)
{
    fprintf(line->stream, "%s\n%*s", ending, indent, "");
    line->column = indent;
}

/* A broken word continues with no indent, so that a shell joins the parts of a key again. */
static void write_word(struct line *line, const char *word, size_t size, int reserved)
{
    bool key = is_key(word);
    int left = measure(word, size), width;

    for (size_t at = 0, bytes; at < size; at += bytes, left -= width) {
        bytes = measure_character(word + at, size - at, &width);
        if (width && line->column + left + reserved > line->limit &&
            line->column + width + (reserved ? reserved : key) > line->limit)
            break_line(line, key ? "\\" : "", 0);
        fwrite(word + at, 1, bytes, line->stream);
        line->column += width;
    }
}

static void write_words(struct line *line, const char *text)
{
    const char *start = text; /* a line that begins with an op and its keys is one shape */
    bool amid_keys = false;

    for (size_t spaces; text[spaces = strspn(text, " ")];) {
        const char *word = text + spaces;
        size_t size = strcspn(word, " ");
        bool keys_go_on = (is_key(word) || (word == start && !line->column)) &&
                          is_key(word + size + strspn(word + size, " "));
        int reserved = keys_go_on ? (int)strlen(CONTINUATION) : 0;
        int needed = measure(word, size) + reserved, spare = line->limit - needed;
        int indent = spare >= 0 && spare < line->indent ? spare : line->indent;

        if (line->column + (int)spaces <= spare || (spare < 0 && line->column <= line->indent &&
                                                    line->column + (int)spaces < line->limit / 2)) {
            fprintf(line->stream, "%*s", (int)spaces, "");
            line->column += (int)spaces;
        } else if (line->column) {
            break_line(line, amid_keys ? CONTINUATION : "", indent);
        }
        write_word(line, word, size, reserved);
        amid_keys = keys_go_on;
        text = word + size;
    }
}

void wrap_write(FILE *stream, int limit, const char *lead, const char *text)
{
    int reach = wrap_width(lead);
    struct line line = {stream, limit, reach};

    if (reach + wrap_width(text) <= limit) {
        fprintf(stream, "%s%s\n", lead, text);
        return;
    }
    if (reach <= SHORT_INDENT || limit - reach >= MIN_ROOM_COLUMNS) {
        fputs(lead, stream);
        line.column = reach;
    } else {
        line.indent = SHORT_INDENT;
        write_words(&line, lead);
        if (line.column)
            fputc('\n', stream);
        fprintf(stream, "%*s", SHORT_INDENT, "");
        line.column = SHORT_INDENT;
    }
    write_words(&line, text);
    fputc('\n', stream);
}
