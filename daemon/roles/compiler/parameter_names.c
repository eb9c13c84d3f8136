#include "daemon/roles/compiler/parameter_names.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

#define SPACE " \t\r\n"
#define MAX_MACRO_DEPTH 4

/* Words that end a parameter which has no name. */
#define TYPE_WORDS " char short int long unsigned bool float double const __restrict__ "

static bool is_word(char byte)
{
    return isalnum((unsigned char)byte) || byte == '_';
}

static void blank_comments_and_splices(char *at)
{
    while (*at) {
        size_t length = 0;

        if (strncmp(at, "//", 2) == 0) {
            length = strcspn(at, "\n");
        } else if (strncmp(at, "/*", 2) == 0) {
            const char *end = strstr(at + 2, "*/");
            length = end ? (size_t)(end - at) + 2 : strlen(at);
        } else if (strncmp(at, "\\\n", 2) == 0 || strncmp(at, "\\\r\n", 3) == 0) {
            length = strcspn(at, "\n") + 1;
        }
        memset(at, ' ', length);
        at += length ? length : 1;
    }
}

/* All of the override's files as one text. The caller frees it. */
static char *join_files(const Ovd__Compile *job)
{
    char *code = alloc_string("");

    for (size_t i = 0; i < job->n_files; i++) {
        ProtobufCBinaryData file = job->files[i]->data;
        size_t start = strlen(code);
        char *longer =
            alloc_format("%s%.*s\n", code, (int)file.len, file.len ? (const char *)file.data : "");

        free(code);
        code = longer;
        blank_comments_and_splices(code + start);
    }
    return code;
}

/* The first of `stops` that is outside all brackets, or the end of the text. */
static const char *find_outside_brackets(const char *at, const char *stops)
{
    for (int depth = 0; *at && (depth || !strchr(stops, *at)); at++)
        depth += (strchr("(<[", *at) != NULL) - (strchr(")>]", *at) != NULL);
    return at;
}

/* The body of the one macro of that name, or NULL. */
static const char *find_macro(const char *code, const char *name, size_t length)
{
    char *heading = alloc_format("#define %.*s ", (int)length, name);
    const char *first = strstr(code, heading);
    const char *body = first && !strstr(first + 1, heading) ? first + strlen(heading) : NULL;

    free(heading);
    return body;
}

/* Adds the names in a list that ends at the second of `stops`. False if they cannot be told. */
/* NOLINTNEXTLINE(misc-no-recursion): MAX_MACRO_DEPTH bounds it. */
static bool read_list(const char *code, const char *at, const char *stops, int depth,
                      struct signature *found)
{
    for (const char *stop;; at = stop + 1) {
        const char *end = stop = find_outside_brackets(at, stops), *name;
        char spaced[sizeof found->parameters->name + 2];

        at += strspn(at, " \t");
        while (end > at && isspace((unsigned char)end[-1]))
            end--;
        for (name = end; name > at && is_word(name[-1]);)
            name--;
        if (memchr(at, '#', (size_t)(end - at)) || memchr(at, '(', (size_t)(end - at)) ||
            found->count == SIGNATURE_MAX_PARAMETERS)
            return false;

        int length = (int)(end - name);
        bool is_alone = at + strspn(at, SPACE) >= name;
        const char *macro = is_alone ? find_macro(code, name, (size_t)length) : NULL;
        if (macro && (depth == MAX_MACRO_DEPTH || !read_list(code, macro, ",\n", depth + 1, found)))
            return false;
        snprintf(spaced, sizeof spaced, " %.*s ", length, name);
        if (!is_alone && !strstr(TYPE_WORDS, spaced))
            snprintf(found->parameters[found->count].name, sizeof found->parameters->name, "%.*s",
                     length, name);
        found->count += !macro;
        if (*stop != ',')
            return true;
    }
}

/* If the name at `at` begins a function's definition, returns its list of parameters. */
static const char *list_of_definition(const char *code, const char *at, const char *kernel)
{
    const char *open = at + strlen(kernel) + strspn(at + strlen(kernel), SPACE);

    if ((at > code && is_word(at[-1])) || *open != '(')
        return NULL;

    const char *close = find_outside_brackets(open + 1, ")");
    return *close && close[1 + strspn(close + 1, SPACE)] == '{' ? open + 1 : NULL;
}

void parameter_names_find(const Ovd__Compile *job, const char *kernel, struct signature *signature)
{
    char *code = join_files(job);
    struct signature match = {0};
    int matches = 0;

    for (const char *at = code; (at = strstr(at, kernel)); at++) {
        const char *list = list_of_definition(code, at, kernel);
        struct signature found = {0};

        if (list && read_list(code, list, ",)", 0, &found) && found.count == signature->count) {
            match = found;
            matches++;
        }
    }
    for (uint32_t i = 0; matches == 1 && i < match.count; i++)
        memcpy(signature->parameters[i].name, match.parameters[i].name,
               sizeof match.parameters[i].name);
    free(code);
}
