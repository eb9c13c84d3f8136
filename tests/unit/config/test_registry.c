#include <iconv.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"
#include "fixture.h"

#define HOST "op: rms_norm\nbackend: host\n"

static struct override *load(const char *folder)
{
    struct override *override = NULL;
    struct error err;

    if (override_load(folder, &override, &err))
        fail_msg("%s", err.message);
    return override;
}

static void refuse(const char *folder, const char *expected)
{
    struct override *override = NULL;
    struct error err;

    assert_int_not_equal(override_load(folder, &override, &err), 0);
    assert_null(override);
    assert_contains(err.message, expected);
}

static bool same_hash(const char *folder, const char *other_folder)
{
    struct override *one = load(folder), *other = load(other_folder);
    bool same = strcmp(one->hash, other->hash) == 0;

    override_free(one);
    override_free(other);
    return same;
}

static void add(const char *folder)
{
    struct error err;

    assert_int_equal(registry_add(&fixture_registry, folder, false, &err), 0);
}

static void test_manifest(void **state)
{
    (void)state;
    fixture_write_override("o", "name: my-norm_2.x\nop: RMS_Norm\nbackend: CUDA\npriority: -5\n"
                                "nondeterministic: true\n"
                                "planner: ./my plan.c\ndescription: |\n  two\n  lines\n");
    fixture_write("o/my plan.c", "int a;");

    struct override *override = load("o/");
    assert_string_equal(override->name, "my-norm_2.x");
    assert_string_equal(override->op->name, "rms_norm");
    assert_int_equal(override->backend, BACKEND_CUDA);
    assert_int_equal(override->priority, -5);
    assert_true(override->nondeterministic);
    assert_string_equal(override->description, "two lines");
    assert_string_equal(override->planner, "my plan.c");
    assert_string_equal(override->source, "kernel.c");
    assert_int_equal(*override->path, '/');
    assert_int_equal(override->file_count, 4);
    assert_string_equal(override->files[1].name, "my plan.c");
    assert_string_equal(override->files[1].data, "int a;");
    assert_int_equal(strspn(override->hash, "0123456789abcdef"), 32);
    override_free(override);

    fixture_write_override("o", "name: a\n" HOST);
    override = load("o");
    assert_int_equal(override->priority, 0);
    assert_false(override->nondeterministic);
    assert_null(override->binary);
    assert_string_equal(override->planner, "planner.c");
    assert_string_equal(override->description, "");
    override_free(override);
}

static void test_bad_manifests(void **state)
{
    static const char *const CASES[][2] = {
        {HOST, "/o/override.yaml:1:1: missing key 'name'"},
        {"name: -rf\n" HOST, ":3:7: name: '-rf' is not valid"},
        {"name: a/b\n" HOST, ":3:7: name: 'a/b' is not valid"},
        {"name: a123456789012345678901234567890123456789012345678901234567890123\n" HOST,
         "up to 63 letters"},
        {"name: Reference\n" HOST, "'Reference' is reserved"},
        {"name: auto\n" HOST, "'auto' is reserved"},
        {"name: a\nop: rmsnorm\nbackend: host\n",
         ":4:5: unknown op 'rmsnorm': expected grouped_gemm, "},
        {"name: a\nop: rms_norm\nbackend: gpu\n", ":5:10: backend: 'gpu' is not one of host, cuda"},
        {"name: a\n" HOST "prority: 1\n", ":6:1: unknown key 'prority' in the manifest"},
        {"name: a\n" HOST "priority: high\n", ":6:11: priority: 'high' is not a whole number"},
        {"name: a\n" HOST "priority: 1000001\n", "from -1000000 to 1000000"},
        {"name: a\n" HOST "planner: ../o/planner.c\n", "'../o/planner.c' is not a file in this"},
        {"name: a\n" HOST "planner: override.yaml\n", "must end in .c"},
        {"name: a\n" HOST "nondeterministic: a bit\n", ":6:19: nondeterministic: 'a bit' is not"},
        {"name: a\n" HOST "binary: k.cubin\n", ":6:1: binary: give this or 'source', not both"},
        {"name: a\n" HOST "source: planner.c\n", ":6:1: duplicate key 'source'"},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        fixture_write_override("o", CASES[i][0]);
        refuse("o", CASES[i][1]);
    }
    fixture_write_override("o", "name: a\n" HOST);
    assert_int_equal(unlink("o/planner.c"), 0);
    refuse("o", "planner: 'planner.c' is not a file in this folder, which has kernel.c");
    fixture_write("o/override.yaml", "version: 1\nname: a\n" HOST);
    refuse("o", ":1:1: missing key 'source'");
    fixture_write("o/override.yaml", "version: 1\nname: a\n" HOST "binary: kernel.c\n");
    refuse("o", ":5:1: binary: only a cuda override");
    fixture_write("o/override.yaml", "version: 2\nnew_key: 1\n");
    refuse("o", ":1:10: version '2' is newer than this ovd");
    refuse("absent", "absent: No such file");
}

static void test_hash_covers_names_and_contents_only(void **state)
{
    static const char *const IGNORED[] = {"b/.hidden", "b/kernel.c~", "b/#kernel.c#", "b/x.orig",
                                          "b/sub/x.h"};

    (void)state;
    fixture_write_override("a", "name: a\n" HOST);
    fixture_write_override("b", "name: a\n" HOST);
    for (size_t i = 0; i < ARRAY_COUNT(IGNORED); i++)
        fixture_write(IGNORED[i], "x");
    assert_int_equal(mkfifo("b/pipe", 0600), 0);
    assert_true(same_hash("a", "b"));

    fixture_write("a/x", "yz");
    fixture_write("b/xy", "z");
    assert_false(same_hash("a", "b"));
    assert_int_equal(rename("b/xy", "b/x"), 0);
    assert_false(same_hash("a", "b"));
    fixture_write("b/x", "yz");
    assert_true(same_hash("a", "b"));
}

static void test_linked_files(void **state)
{
    (void)state;
    fixture_write_override("o/..2026", "name: a\n" HOST);
    assert_int_equal(symlink("..2026", "o/..data"), 0);
    assert_int_equal(symlink("..data/override.yaml", "o/override.yaml"), 0);
    assert_int_equal(symlink("..data/planner.c", "o/planner.c"), 0);
    assert_int_equal(symlink("..data/kernel.c", "o/kernel.c"), 0);
    assert_true(same_hash("o", "o/..2026"));
}

static void test_bad_file_names(void **state)
{
    static const char *const CASES[][2] = {
        {"o/a\nb.h", "/o/a?b.h: a file's name must be printable"},
        {"o/a\"b.h", "a file's name must be printable"},
        {"o/ovd_override.h", "the daemon supplies this header"},
    };

    (void)state;
    fixture_write_override("o", "name: a\n" HOST);
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        fixture_write(CASES[i][0], "");
        refuse("o", CASES[i][1]);
        assert_int_equal(unlink(CASES[i][0]), 0);
    }
}

static void test_file_limits(void **state)
{
    char path[32];

    (void)state;
    fixture_write_override("o", "name: a\n" HOST);
    for (int i = 3; i < OVERRIDE_MAX_FILES; i++) {
        snprintf(path, sizeof path, "o/%d.h", i);
        fixture_write(path, "");
    }
    override_free(load("o"));
    fixture_write("o/z.h", "");
    refuse("o", "over the limit of 64 files");
    assert_int_equal(truncate("o/3.h", OVERRIDE_LIMIT_BYTES), 0);
    assert_int_equal(truncate("o/4.h", 1), 0);
    refuse("o", "its files together are over the limit of 2MiB");
}

#define FIRST_KEYS "version: 1\nname: a\n" HOST
#define FLOW_KEYS "version: 1, name: a, op: rms_norm, backend: host"
#define SOURCE "source: kernel.c\n"

static void test_included_files(void **state)
{
    (void)state;
    fixture_write("all/o/override.yaml",
                  FIRST_KEYS "include: [../first/, ../second, ., ../first]\n" SOURCE);
    fixture_write("all/o/own.h", "own");
    fixture_write("all/first/own.h", "first");
    fixture_write("all/first/kernel.c", "#include \"a.h\"");
    fixture_write("all/first/kernel.c~", "backup");
    fixture_write("all/first/sub/deep.h", "");
    fixture_write("all/second/kernel.c", "second");
    fixture_write("all/second/planner.c", "second");
    fixture_write("all/second/a.h", "int a;");
    fixture_write("flat/override.yaml", FIRST_KEYS SOURCE);
    fixture_write("flat/own.h", "own");
    fixture_write("flat/kernel.c", "#include \"a.h\"");
    fixture_write("flat/planner.c", "second");
    fixture_write("flat/a.h", "int a;");
    assert_true(same_hash("all/o", "flat"));

    /* ".." is the parent of the real folder, not of the link. */
    assert_int_equal(symlink("all/o", "link"), 0);
    assert_true(same_hash("link", "flat"));

    add("all");
    assert_int_equal(fixture_registry.count, 1);
    assert_int_equal(fixture_registry.problem_count, 0);

    fixture_write("all/second/override.yaml", "include: absent");
    fixture_write("all/second/kernel.c", "hidden by the first folder's");
    assert_true(same_hash("all/o", "flat"));

    fixture_write("all/second/a.h", "int b;");
    struct override *edited = load("all/o");
    assert_string_not_equal(edited->hash, fixture_registry.overrides[0]->hash);
    assert_string_not_equal(edited->code_hash, fixture_registry.overrides[0]->code_hash);
    override_free(edited);
}

/* Writes UTF-8 text in another encoding, with a byte order mark. */
static void write_encoded(const char *path, const char *text, const char *encoding)
{
    char *marked = alloc_format(BYTE_ORDER_MARK "%s", text), encoded[1024];
    char *in = marked, *out = encoded;
    size_t in_left = strlen(marked), out_left = sizeof encoded;
    iconv_t converter = iconv_open(encoding, "UTF-8");
    struct error err;

    assert_int_equal(iconv(converter, &in, &in_left, &out, &out_left), 0);
    assert_int_equal(file_replace(path, encoded, sizeof encoded - out_left, &err), 0);
    iconv_close(converter);
    free(marked);
}

static void test_include_is_stripped_in_every_form(void **state)
{
    static const char *const ENCODINGS[] = {"UTF-8", "UTF-16LE", "UTF-16BE"};
    static const char *const CASES[][2] = {
        {FIRST_KEYS "include: ../s\n" SOURCE, FIRST_KEYS SOURCE},
        {"include: ../s\n" FIRST_KEYS SOURCE, FIRST_KEYS SOURCE},
        {FIRST_KEYS SOURCE "Include: [../s]", FIRST_KEYS SOURCE},
        {FIRST_KEYS SOURCE "include:\n- ../s\n- ../s\n...\n", FIRST_KEYS SOURCE "...\n"},
        {FIRST_KEYS "# é\U0001f600\ninclude: # a\n  - ../s # é\n\n  - '../s' # c\n\n# d\n" SOURCE,
         FIRST_KEYS "# é\U0001f600\n\n# d\n" SOURCE},
        {FIRST_KEYS "\"include\": [\n  ../s,\n  ../s,\n]\n" SOURCE, FIRST_KEYS SOURCE},
        {FIRST_KEYS "\r\ninclude:\r\n  - ../s\r\n\r\n" SOURCE, FIRST_KEYS "\r\n\r\n" SOURCE},
        {FIRST_KEYS "include: >-\n  ../s\n# a\n" SOURCE, FIRST_KEYS "# a\n" SOURCE},
        {FIRST_KEYS "? include\n: ../s\n" SOURCE, FIRST_KEYS SOURCE},
        {FIRST_KEYS "include: [&s ../s, *s]\n" SOURCE, FIRST_KEYS SOURCE},
        {FIRST_KEYS "description: &s ../s\ninclude: *s\n" SOURCE,
         FIRST_KEYS "description: &s ../s\n" SOURCE},
        {FIRST_KEYS "<<: {include: ../s}\n" SOURCE, FIRST_KEYS "<<: {}\n" SOURCE},
        {"{include: ../s, " FLOW_KEYS ", " SOURCE "}", "{" FLOW_KEYS ", " SOURCE "}"},
        {"{" FLOW_KEYS ", include: [../s, .], " SOURCE "}", "{" FLOW_KEYS ", " SOURCE "}"},
        {"{" FLOW_KEYS ", source: kernel.c, include: ../s}", "{" FLOW_KEYS ", source: kernel.c}"},
        {"{" FLOW_KEYS ",\n  include: ../s,\n  " SOURCE "}", "{" FLOW_KEYS ",\n  " SOURCE "}"},
    };

    (void)state;
    fixture_write_override("s", "");
    fixture_write_override("flat", "");
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        fixture_write("o/override.yaml", CASES[i][0]);
        struct override *override = load("o");
        assert_string_equal(override_find_file(override, "override.yaml")->data, CASES[i][1]);
        override_free(override);

        for (size_t j = 0; j < ARRAY_COUNT(ENCODINGS); j++) {
            write_encoded("o/override.yaml", CASES[i][0], ENCODINGS[j]);
            write_encoded("flat/override.yaml", CASES[i][1], ENCODINGS[j]);
            assert_true(same_hash("o", "flat"));
        }
    }
}

static void test_bad_includes(void **state)
{
    static const char *const CASES[][2] = {
        {"include: ../absent\n", "/o/override.yaml:6:10: include: /"},
        {"include: ../absent\n", "/o/../absent: No such file"},
        {"include:\n  - ../s\n  - /absent\n", ":8:5: include: /absent: No such file"},
        {"include: [kernel.c]\n", "/o/kernel.c: Not a directory"},
        {"include:\n", ":6:1: 'include' has no value"},
        {"include: ['']\n", ":6:11: 'include' has no value"},
        {"include: []\n", ":6:10: include: '[]' is an empty list"},
        {"include: [[../s]]\n", ":6:11: include: expected a single value, not a list"},
        {"include: {a: b}\n", ":6:10: include: expected a single value, not a mapping"},
        {"include: [.,.,.,.,.,.,.,.,.,.,.,.,.,.,.,.,.]\n", ":6:43: include: over the limit of 16"},
        {"include: ../copied\n", "/copied/ovd_override.h: the daemon supplies this header"},
        {"include:\n  - ../s\npriority: high\n", ":8:11: priority: 'high' is not"},
        {"include: ../s\nplanner: ../s/other.c\n", "under 'include' and give the name alone"},
        {"include: &s ../s\ndescription: *s\n", ":6:1: include: copies of an override leave"},
        {"include: ../s\n<<: {include: ../s}\n", ":6:1: include: copies of an override leave"},
        {"description: |\n  a\ninclude: ../s\n  # b\n", ":8:1: include: copies of an override"},
    };

    (void)state;
    fixture_write("s/other.c", "");
    fixture_write("copied/ovd_override.h", "");
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        char *keys = alloc_format("name: a\n" HOST "%s", CASES[i][0]);

        fixture_write_override("o", keys);
        refuse("o", CASES[i][1]);
        free(keys);
    }
}

static void test_included_files_count_in_the_limits(void **state)
{
    char path[32];

    (void)state;
    fixture_write_override("o", "name: a\n" HOST "include: ../s\n");
    fixture_write_override("s", "");
    for (int i = 3; i < OVERRIDE_MAX_FILES; i++) {
        snprintf(path, sizeof path, "s/%d.h", i);
        fixture_write(path, "");
    }
    assert_int_equal(truncate("s/kernel.c", OVERRIDE_LIMIT_BYTES), 0);
    override_free(load("o"));
    fixture_write("o/z.h", "");
    refuse("o", "override.yaml:6:10: include: ");
    refuse("o", "over the limit of 64 files");
    assert_int_equal(truncate("s/3.h", OVERRIDE_LIMIT_BYTES), 0);
    refuse("o", "its files together are over the limit of 2MiB");
}

static void test_folder_of_overrides(void **state)
{
    const struct registry *registry = &fixture_registry;
    struct error err;

    (void)state;
    fixture_write_override("all/1", "name: low\npriority: -1\n" HOST);
    fixture_write_override("all/2", "name: b\n" HOST);
    fixture_write_override("all/3", "name: a\n" HOST);
    fixture_write_override("all/4", "name: a\npriority: 9\n" HOST);
    fixture_write_override("all/5", "name: broken\n");
    fixture_write("all/6/override.yml", "");
    fixture_write_override("all/.hidden", "name: hidden\n" HOST);
    fixture_write("all/notes/README", "");
    fixture_write("all/README", "");
    fixture_write_override("one", "name: top\npriority: 100\n" HOST);
    add("all");
    add("./all/");
    add("all/2");
    assert_int_equal(registry_add(&fixture_registry, "one", true, &err), 0);

    static const char *const ORDER[] = {"top", "a", "b", "low"};
    assert_int_equal(registry->count, ARRAY_COUNT(ORDER));
    for (size_t i = 0; i < ARRAY_COUNT(ORDER); i++) {
        assert_ptr_equal(registry->overrides[i], registry_find(registry, ORDER[i]));
        assert_int_equal(registry->overrides[i]->shipped, i == 0);
    }
    assert_null(registry_find(registry, "hidden"));
    assert_int_equal(registry->problem_count, 3);
    assert_contains(registry->problems[0], "/all/4: the name 'a' is already taken by /");
    assert_contains(registry->problems[1], "/all/5/override.yaml:1:1: missing key 'op'");
    assert_contains(registry->problems[2], "/all/6: no file named override.yaml");
}

static void test_folder_without_overrides(void **state)
{
    struct error err;

    (void)state;
    fixture_write("none/README", "");
    add("none");
    assert_int_equal(fixture_registry.problem_count, 1);
    assert_contains(fixture_registry.problems[0], "/none: no override.yaml");
    assert_int_equal(registry_add(&fixture_registry, "absent", false, &err), ERR_NOT_FOUND);
    assert_int_equal(registry_add(&fixture_registry, "none/README", false, &err), ERR_SYSTEM);
    assert_contains(err.message, "none/README: Not a directory");
}

static void test_full_registry(void **state)
{
    struct error err;
    char name[32];

    (void)state;
    for (int i = 0; i < REGISTRY_MAX_OVERRIDES; i++) {
        snprintf(name, sizeof name, "o%d", i);
        fixture_install(name, "rms_norm", "host", 0);
    }
    add("o0");
    fixture_write_override("extra", "name: extra\n" HOST);
    assert_int_equal(registry_add(&fixture_registry, "extra", false, &err), ERR_LIMIT);
    assert_int_equal(fixture_registry.count, REGISTRY_MAX_OVERRIDES);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(test_manifest),
        fixture_test(test_bad_manifests),
        fixture_test(test_hash_covers_names_and_contents_only),
        fixture_test(test_linked_files),
        fixture_test(test_bad_file_names),
        fixture_test(test_file_limits),
        fixture_test(test_included_files),
        fixture_test(test_include_is_stripped_in_every_form),
        fixture_test(test_bad_includes),
        fixture_test(test_included_files_count_in_the_limits),
        fixture_test(test_folder_of_overrides),
        fixture_test(test_folder_without_overrides),
        fixture_test(test_full_registry),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
