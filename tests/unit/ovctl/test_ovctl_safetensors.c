/* The safetensors reader and writer. Each test runs in an empty folder. */
#include "unit.h"

#include <endian.h>
#include <glob.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"
#include "client/ovctl/files/safetensors.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"

#define PATH "t.safetensors"
#define TENSOR(name, dtype, shape, offsets) \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

static const char DATA[] = "0123456789abcdefghijklmnopqrstuv";
static char folder[64];
static struct safetensors_file file;
static struct error err;

static int enter_folder(void **state)
{
    (void)state;
    text_copy(folder, sizeof folder, "/tmp/ovd-safetensors-XXXXXX");
    file = (struct safetensors_file){.fd = -1};
    return !mkdtemp(folder) || chdir(folder);
}

static int leave_folder(void **state)
{
    (void)state;
    safetensors_close(&file);
    file_remove_tree(folder);
    return 0;
}

static int reopen(void)
{
    safetensors_close(&file);
    return safetensors_open(PATH, &file, &err);
}

static int open_made(const char *header, size_t data_bytes)
{
    uint64_t length = htole64(strlen(header));
    FILE *out = fopen(PATH, "we");

    fwrite(&length, sizeof length, 1, out);
    fputs(header, out);
    fwrite(DATA, 1, data_bytes, out);
    assert_int_equal(fclose(out), 0);
    return reopen();
}

static void assert_entry(size_t index, const char *name, int dtype, const char *sizes,
                         const char *bytes)
{
    char text[LAYOUT_TEXT_BYTES], data[sizeof DATA] = "";

    assert_in_range(index, 0, file.count - 1);
    assert_string_equal(file.entries[index].name, name);
    assert_int_equal(file.entries[index].dtype, dtype);
    assert_string_equal(layout_format(&file.entries[index].layout, text), sizes);
    assert_int_equal(safetensors_read(&file, &file.entries[index], data, &err), 0);
    assert_string_equal(data, bytes);
}

static void reads_metadata_padding_and_any_order(void **state)
{
    /* clang-format off */
    static const char HEADER[] = "{"
        TENSOR("b", "F32", "[2]", "[6,14]") ",\n"
        "\"__metadata__\":{\"format\":\"pt\",\"odd\":\"\\u0000\"},"
        TENSOR("e", "F16", "[3,0]", "[6,6]") ","
        TENSOR("a", "BF16", "[1,3]", "[0,6]") "}   ";
    /* clang-format on */

    (void)state;
    assert_int_equal(open_made(HEADER, 14), 0);
    assert_int_equal(file.count, 3);
    assert_entry(0, "a", OVD_BF16, "[1, 3]", "012345");
    assert_entry(1, "e", OVD_F16, "[3, 0]", "");
    assert_entry(2, "b", OVD_F32, "[2]", "6789abcd");
}

static void names_what_is_wrong_with_a_header(void **state)
{
#define ONE(dtype, shape, offsets) "{" TENSOR("x", dtype, shape, offsets) "}"
#define TWO(name, offsets) \
    "{" TENSOR("x", "F32", "[2]", "[0,8]") "," TENSOR(name, "F32", "[2]", offsets) "}"
    static const struct {
        const char *header;
        size_t data_bytes;
        const char *message;
    } CASES[] = {
        {"", 0, "not valid JSON"},
        {"{\"x\":", 0, "not valid JSON"},
        {"{\"\xff\":1}", 0, "not valid JSON"},
        {"[]", 0, "not a JSON object"},
        {"{\"x\":1}", 0, "tensor 'x' needs a dtype"},
        {"{\"x\":{\"dtype\":\"F32\",\"shape\":[1]}}", 4, "data_offsets"},
        {ONE("F32", "[1]", "[0,4,8]"), 4, "two data_offsets"},
        {ONE("F64", "[1]", "[0,8]"), 8, "tensor 'x' has the dtype 'F64': expected F32, F16, BF16"},
        {ONE("F32", "[-1]", "[0,4]"), 4, "not a list of whole numbers"},
        {ONE("F32", "[1.0]", "[0,4]"), 4, "not a list of whole numbers"},
        {ONE("F32", "1", "[0,4]"), 4, "not a list of whole numbers"},
        {ONE("F32", "[]", "[0,4]"), 4, "has 0 dimensions"},
        {ONE("F32", "[1,1,1,1,1,1,1,1,1]", "[0,4]"), 4, "has 9 dimensions"},
        {ONE("F32", "[4294967296,4294967296]", "[0,0]"), 0, "more than 2^48 elements"},
        {ONE("F32", "[3]", "[0,8]"), 8, "is F32 [3], which takes 12 bytes"},
        {ONE("F32", "[1]", "[-4,0]"), 4, "data_offsets [-4, 0]"},
        {ONE("F32", "[1]", "[4,0]"), 4, "data_offsets [4, 0]"},
        {ONE("F32", "[2]", "[0,8]"), 7, "truncated: tensor 'x' ends at byte 8"},
        {ONE("F32", "[2]", "[0,8]"), 10, "the last 2 bytes are in no tensor"},
        {TWO("w", "[4,12]"), 12, "tensors 'x' and 'w' overlap"},
        {TWO("w", "[12,20]"), 20, "4 bytes before 'w' are in no tensor"},
        {TWO("x", "[8,16]"), 16, "duplicate"},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_COUNT(CASES); i++) {
        assert_int_not_equal(open_made(CASES[i].header, CASES[i].data_bytes), 0);
        assert_contains(err.message, PATH ": ");
        assert_contains(err.message, CASES[i].message);
    }
}

static void every_truncation_is_noticed(void **state)
{
    char data[sizeof DATA];

    (void)state;
    assert_int_equal(open_made(TWO("w", "[8,16]"), 16), 0);
    off_t size = (off_t)file.data_start + 16;

    assert_int_equal(truncate(PATH, size - 1), 0);
    assert_int_equal(safetensors_read(&file, &file.entries[1], data, &err), ERR_INVALID);
    while (size--) {
        assert_int_equal(truncate(PATH, size), 0);
        assert_int_equal(reopen(), ERR_INVALID);
        assert_contains(err.message, "truncated");
    }
}

static void refuses_other_kinds_of_file(void **state)
{
    (void)state;
    assert_int_not_equal(reopen(), 0);
    assert_contains(err.message, PATH ": No such file");
    assert_int_equal(mkfifo(PATH, 0600), 0);
    assert_int_equal(reopen(), ERR_INVALID);
    assert_contains(err.message, "not a regular file");
    assert_int_equal(file_replace(PATH, DATA, sizeof DATA, &err), 0);
    assert_int_equal(reopen(), ERR_LIMIT);
    assert_contains(err.message, "not a safetensors file");
}

static void every_dtype_has_a_name(void **state)
{
    (void)state;
    for (int dtype = 1; dtype_valid(dtype); dtype++)
        assert_non_null(safetensors_dtype_name(dtype));
}

static int write_sample(const char *path)
{
    struct ovd_operand y = {"y", .dtype = OVD_BF16,
                            .layout = layout_contiguous(2, (long long[]){1, 3})};
    struct ovd_operand r = {"r", .dtype = OVD_F32,
                            .layout = layout_contiguous(1, (long long[]){1})};

    return safetensors_write(path, (struct safetensors_tensor[]){{&y, "abcdef"}, {&r, "wxyz"}}, 2,
                             &err);
}

static void writes_aligned_tensors(void **state)
{
    (void)state;
    assert_int_equal(write_sample(PATH), 0);
    assert_int_equal(reopen(), 0);
    assert_int_equal(file.data_start % 8, 0);
    assert_entry(0, "r", OVD_F32, "[1]", "wxyz");
    assert_entry(1, "y", OVD_BF16, "[1, 3]", "abcdef");
}

static void replacing_keeps_the_mode_and_a_link(void **state)
{
    struct stat info;

    (void)state;
    assert_int_equal(open_made("{}", 0), 0);
    assert_int_equal(chmod(PATH, 0640), 0);
    assert_int_equal(symlink(PATH, "link"), 0);
    assert_int_equal(write_sample("link"), 0);
    assert_int_equal(lstat("link", &info), 0);
    assert_true(S_ISLNK(info.st_mode));
    assert_int_equal(stat(PATH, &info), 0);
    assert_int_equal(info.st_mode & ACCESSPERMS, 0640);
    assert_int_equal(reopen(), 0);
    assert_int_equal(file.count, 2);
}

/* RLIMIT_FSIZE makes the write fail at the first byte, then the second, until one succeeds. */
static void a_failed_write_leaves_the_old_file_alone(void **state)
{
    struct rlimit before;
    glob_t leftovers;
    rlim_t room = 0;

    (void)state;
    assert_int_equal(open_made(ONE("F32", "[1]", "[0,4]"), 4), 0);
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &before);
    for (;; room++) {
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){room, before.rlim_max});
        int rc = write_sample(PATH);
        setrlimit(RLIMIT_FSIZE, &before);
        if (!rc)
            break;
        assert_contains(err.message, PATH ": cannot write: File too large");
        assert_int_equal(glob(".[!.]*", 0, NULL, &leftovers), GLOB_NOMATCH);
        assert_int_equal(reopen(), 0);
        assert_entry(0, "x", OVD_F32, "[1]", "0123");
    }
    assert_int_equal(reopen(), 0);
    assert_int_equal(room, file.data_start + 10);
}

static void says_why_it_cannot_write(void **state)
{
    (void)state;
    assert_int_equal(write_sample("no/such"), ERR_SYSTEM);
    assert_contains(err.message, "no/such: cannot write: No such file");
    assert_int_equal(write_sample("."), ERR_SYSTEM);
    assert_contains(err.message, "Is a directory");
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, enter_folder, leave_folder)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_FOLDER(reads_metadata_padding_and_any_order),
        IN_FOLDER(names_what_is_wrong_with_a_header),
        IN_FOLDER(every_truncation_is_noticed),
        IN_FOLDER(refuses_other_kinds_of_file),
        IN_FOLDER(every_dtype_has_a_name),
        IN_FOLDER(writes_aligned_tensors),
        IN_FOLDER(replacing_keeps_the_mode_and_a_link),
        IN_FOLDER(a_failed_write_leaves_the_old_file_alone),
        IN_FOLDER(says_why_it_cannot_write),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
