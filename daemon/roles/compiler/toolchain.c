#include "daemon/roles/compiler/toolchain.h"

#include <string.h>

#include "base/alloc.h"
#include "base/text.h"

/* The registry allows no name that would need escapes. */
char *toolchain_copy_source(const Ovd__SourceFile *file, const char *prefix, size_t *size)
{
    char *text = alloc_format("#line 1 \"%s%s\"\n", prefix, file->name);
    size_t heading = strlen(text), skip = strlen(BYTE_ORDER_MARK);

    if (file->data.len < skip || memcmp(file->data.data, BYTE_ORDER_MARK, skip) != 0)
        skip = 0;
    *size = heading + file->data.len - skip;
    text = alloc_resize(text, *size + 1, 1);
    if (file->data.len)
        memcpy(text + heading, file->data.data + skip, *size - heading);
    text[*size] = '\0';
    return text;
}

static bool is_in_name(const Ovd__Compile *job, const char *log, const char *found, size_t length)
{
    for (size_t i = 0; i < job->n_files; i++) {
        const char *name = job->files[i]->name;
        size_t size = strlen(name);

        /* A file whose whole name is the words cannot be told from them. */
        for (size_t before = 0; size > length && before + length <= size; before++) {
            if (before <= (size_t)(found - log) && strncmp(found - before, name, size) == 0)
                return true;
        }
    }
    return false;
}

const char *toolchain_find_words(const Ovd__Compile *job, const char *log, const char *words)
{
    const char *found = strstr(log, words);

    while (found && is_in_name(job, log, found, strlen(words)))
        found = strstr(found + 1, words);
    return found;
}

int toolchain_blame_source(const Ovd__Compile *job, const char *log, struct error *err)
{
    const char *line = toolchain_find_words(job, log, "undefined reference");

    if (!line)
        line = toolchain_find_words(job, log, "error:");
    if (!line)
        line = toolchain_find_words(job, log, "error");
    if (!line)
        line = log;
    while (line > log && line[-1] != '\n')
        line--;
    if (!*line)
        return error_set(err, ERR_INVALID, "the compiler failed without a message");
    return error_set(err, ERR_INVALID, "%.*s", (int)strcspn(line, "\n"), line);
}
