#include "daemon/registry/code_hash.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* The files that count, in the order in which they were found. */
struct walk {
    const struct override *override;
    const struct override_file *files[OVERRIDE_MAX_FILES];
    size_t count;
    bool found[OVERRIDE_MAX_FILES];
};

static bool is_word(char byte)
{
    return isalnum((unsigned char)byte) || byte == '_';
}

/* The length of the comment or the spacing at the start of `text`, which may be 0. */
static size_t blank_length(const char *text)
{
    if (strncmp(text, "//", 2) == 0)
        return strcspn(text, "\n");
    if (strncmp(text, "/*", 2) == 0) {
        const char *end = strstr(text + 2, "*/");
        return end ? (size_t)(end - text) + 2 : strlen(text);
    }
    return isspace((unsigned char)*text) || (*text == '\\' && (text[1] == '\n' || text[1] == '\r'));
}

/* The length of the quoted text at the start of `text`, or else 1. */
static size_t literal_length(const char *text)
{
    size_t length = 1;

    if (*text != '"' && *text != '\'')
        return 1;
    while (text[length] && text[length] != '\n' && text[length] != *text)
        length += text[length] == '\\' && text[length + 1] ? 2 : 1;
    return length + (text[length] == *text);
}

/* C or CUDA with no comments, and a space only where it parts two words. The caller frees it. */
static char *strip(const struct override_file *file, size_t *size)
{
    const char *at = file->data, *end = at + file->size;
    char *out = alloc_zeroed(file->size + 1, 1);
    bool spaced = false;

    if (strncmp(at, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        at += strlen(BYTE_ORDER_MARK);
    for (*size = 0; at < end;) {
        size_t blank = blank_length(at), length = blank ? blank : literal_length(at);

        if (!blank) {
            if (spaced && *size && is_word(out[*size - 1]) && is_word(*at))
                out[(*size)++] = ' ';
            memcpy(out + *size, at, length);
            *size += length;
        }
        spaced = blank;
        at += length;
    }
    return out;
}

/* As an #include does, directly or through a macro. */
static bool names_file(const char *code, const char *name)
{
    for (const char *at = code; (at = strstr(at, name)); at++) {
        char after = at[strlen(name)];

        if (at > code && strchr("\"</(", at[-1]) && after && strchr("\">\\)", after))
            return true;
    }
    return false;
}

/* Adds the file that is called `name`, or those that `code` names. */
static void add_files(struct walk *walk, const char *name, const char *code)
{
    for (size_t i = 0; i < walk->override->file_count; i++) {
        const struct override_file *file = &walk->override->files[i];

        if (!walk->found[i] &&
            (name ? strcmp(file->name, name) == 0 : names_file(code, file->name))) {
            walk->found[i] = true;
            walk->files[walk->count++] = file;
        }
    }
}

void code_hash_make(const struct override *override, char hash[DIGEST_TEXT_BYTES])
{
    struct walk walk = {override};
    struct digest digest;

    digest_begin(&digest);
    digest_add_text(&digest, override->op->name);
    add_files(&walk, override->source, NULL);
    add_files(&walk, override->planner, NULL);
    for (size_t i = 0; i < walk.count; i++) {
        const struct override_file *file = walk.files[i];
        size_t size;

        if (i == 0 && override->binary) {
            digest_add(&digest, file->data, file->size);
            continue;
        }

        char *code = strip(file, &size);
        digest_add(&digest, code, size);
        add_files(&walk, NULL, code);
        free(code);
    }
    digest_end(&digest, hash);
}
