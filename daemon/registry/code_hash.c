#include "daemon/registry/code_hash.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/text.h"

struct walk {
    const struct override *override;
    /* The source and the files that it includes, in the order in which they were found. */
    const struct override_file *files[OVERRIDE_MAX_FILES];
    size_t file_count;
    bool found[OVERRIDE_MAX_FILES];
    /* Files whose names appear in the code. They are hashed too if has_indirect_include is set. */
    bool mentioned[OVERRIDE_MAX_FILES];
    bool has_indirect_include; /* through a macro, #embed or .incbin */
    bool has_system_include;
    /* A hash of each file's code, and of each include of a header that is not the override's. */
    char (*parts)[DIGEST_TEXT_BYTES];
    size_t part_count;
};

/* Code with no comments, and a space only between two words. */
struct stripped {
    char *text;
    size_t size;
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
    if (strncmp(text, "\\\n", 2) == 0 || strncmp(text, "\\\r\n", 3) == 0)
        return strcspn(text, "\n") + 1;
    return isspace((unsigned char)*text) != 0;
}

/* The length of the word, number or quoted text at the start of `text`, or else 1. */
static size_t token_length(const char *text)
{
    size_t length = 1;

    if (is_word(*text)) {
        /* In C++, an apostrophe may separate a number's digits. */
        while (is_word(text[length]) || (isdigit((unsigned char)*text) && text[length] == '\''))
            length++;
        return length;
    }
    if (*text != '"' && *text != '\'')
        return 1;
    while (text[length] && text[length] != '\n' && text[length] != *text)
        length += text[length] == '\\' && text[length + 1] ? 2 : 1;
    return length + (text[length] == *text);
}

/* Appends one line to `code`, less comments and spacing. Returns the start of the next line. */
static const char *strip_line(const char *at, const char *end, struct stripped *code)
{
    while (at < end && *at != '\n') {
        size_t blank = blank_length(at), length = blank ? blank : token_length(at);

        if (!blank) {
            if (code->size && is_word(code->text[code->size - 1]) && is_word(*at))
                code->text[code->size++] = ' ';
            memcpy(code->text + code->size, at, length);
            code->size += length;
        }
        at += length;
    }
    code->text[code->size] = '\0';
    return at + (at < end);
}

static void add_part(struct walk *walk, const char *data, size_t size)
{
    struct digest digest;

    /* The array is full whenever its count is a power of two. */
    if ((walk->part_count & (walk->part_count - 1)) == 0)
        walk->parts = alloc_resize(walk->parts, 2 * walk->part_count + 1, sizeof *walk->parts);
    digest_begin(&digest);
    digest_add(&digest, data, size);
    digest_end(&digest, walk->parts[walk->part_count++]);
}

static void add_file(struct walk *walk, size_t index)
{
    if (!walk->found[index])
        walk->files[walk->file_count++] = &walk->override->files[index];
    walk->found[index] = true;
}

static bool add_named_file(struct walk *walk, const char *name)
{
    const struct override_file *file = override_find_file(walk->override, name);

    if (file)
        add_file(walk, (size_t)(file - walk->override->files));
    return file != NULL;
}

/* If the line is an #include of a literal name, records that file and returns true. */
static bool take_include(struct walk *walk, const char *line)
{
    static const char INCLUDE[] = "#include";

    if (strncmp(line, INCLUDE, strlen(INCLUDE)) != 0 && strncmp(line, "#embed", 6) != 0) {
        walk->has_indirect_include |= strstr(line, ".incbin") != NULL;
        return false;
    }

    const char *quote = line + strlen(INCLUDE);
    if (strncmp(line, INCLUDE, strlen(INCLUDE)) != 0 || (*quote != '"' && *quote != '<')) {
        walk->has_indirect_include = true;
        return false;
    }

    char *path = alloc_format("%.*s", (int)strcspn(quote + 1, "\">"), quote + 1);
    if (!add_named_file(walk, path + (strncmp(path, "./", 2) == 0 ? 2 : 0))) {
        add_part(walk, path, strlen(path));
        walk->has_system_include |= strcmp(path, "ovd_override.h") != 0;
    }
    free(path);
    return true;
}

static bool mentions(const char *code, const char *name)
{
    for (const char *at = code; (at = strstr(at, name)); at++) {
        char after = at[strlen(name)];

        if (at > code && strchr("\"</(", at[-1]) && after && strchr("\">\\)", after))
            return true;
    }
    return false;
}

static void add_code(struct walk *walk, const struct override_file *file)
{
    const char *at = file->data, *end = at + file->size;
    struct stripped code = {alloc_zeroed(file->size + 1, 1)};

    at += text_byte_order_mark_size(at);
    while (at < end) {
        size_t start = code.size;

        at = strip_line(at, end, &code);
        if (take_include(walk, code.text + start))
            code.size = start;
    }
    code.text[code.size] = '\0';
    add_part(walk, code.text, code.size);
    for (size_t i = 0; i < walk->override->file_count; i++) {
        walk->mentioned[i] |= mentions(code.text, walk->override->files[i].name);
        if (walk->mentioned[i] && walk->has_indirect_include)
            add_file(walk, i);
    }
    free(code.text);
}

static int compare_parts(const void *a, const void *b)
{
    return strcmp(a, b);
}

void code_hash_make(struct override *override)
{
    struct walk walk = {override};
    struct digest digest;

    add_part(&walk, override->op->name, strlen(override->op->name));
    add_named_file(&walk, override->source);
    for (size_t i = 0; i < walk.file_count; i++) {
        if (override->binary)
            add_part(&walk, walk.files[i]->data, walk.files[i]->size);
        else
            add_code(&walk, walk.files[i]);
    }
    qsort(walk.parts, walk.part_count, sizeof *walk.parts, compare_parts);
    digest_begin(&digest);
    digest_add(&digest, walk.parts, walk.part_count * sizeof *walk.parts);
    digest_end(&digest, override->code_hash);
    override->uses_system_headers = walk.has_system_include || walk.has_indirect_include;
    free(walk.parts);
}
