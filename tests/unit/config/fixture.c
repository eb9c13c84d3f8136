#include "fixture.h"

#include <libgen.h>
#include <stdlib.h>
#include <unistd.h>

struct registry fixture_registry;
static struct policy *parsed;
static char *scratch;

int fixture_enter(void **state)
{
    const char *parent = getenv("TMPDIR");

    (void)state;
    scratch = alloc_format("%s/ovd-config-XXXXXX", parent ? parent : "/tmp");
    return mkdtemp(scratch) ? chdir(scratch) : -1;
}

int fixture_leave(void **state)
{
    (void)state;
    policy_free(parsed);
    parsed = NULL;
    registry_clear(&fixture_registry);
    file_remove_tree(scratch);
    free(scratch);
    return chdir("/");
}

void fixture_write(const char *path, const char *text)
{
    char *copy = alloc_string(path);
    struct error err;

    assert_int_equal(file_make_folders(dirname(copy), 0755, &err), 0);
    free(copy);

    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

void fixture_write_override(const char *folder, const char *keys)
{
    char *manifest = alloc_format("version: 1\nsource: kernel.c\n%s", keys);
    const char *files[][2] = {{"override.yaml", manifest}, {"planner.c", ""}, {"kernel.c", ""}};

    for (size_t i = 0; i < ARRAY_COUNT(files); i++) {
        char *path = alloc_format("%s/%s", folder, files[i][0]);
        fixture_write(path, files[i][1]);
        free(path);
    }
    free(manifest);
}

void fixture_install(const char *name, const char *op, const char *backend, int priority)
{
    char *keys =
        alloc_format("name: %s\nop: %s\nbackend: %s\npriority: %d\n", name, op, backend, priority);
    struct error err;

    fixture_write_override(name, keys);
    free(keys);
    assert_int_equal(registry_add(&fixture_registry, name, false, &err), 0);
    assert_non_null(registry_find(&fixture_registry, name));
}

char *fixture_repeat(const char *head, const char *item, int count, const char *tail)
{
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);

    fputs(head, out);
    for (int i = 0; i < count; i++) {
        for (const char *at = item; *at; at++) {
            if (*at == '@')
                fprintf(out, "%d", i);
            else
                fputc(*at, out);
        }
    }
    fputs(tail, out);
    fclose(out);
    return text;
}

const struct policy *fixture_parse(const char *text)
{
    struct error err;

    policy_free(parsed);
    parsed = NULL;
    if (policy_parse("p", text, strlen(text), &fixture_registry, &parsed, &err))
        fail_msg("%s", err.message);
    return parsed;
}

void fixture_refuse(const char *text, const char *expected)
{
    struct policy *policy = NULL;
    struct error err;

    if (policy_parse("p", text, strlen(text), &fixture_registry, &policy, &err) == 0)
        fail_msg("accepted, instead of \"%s\":\n%.400s", expected, text);
    assert_null(policy);
    assert_contains(err.message, expected);
}
