#include "client/ovctl/files/list_file.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "base/text.h"
#include "base/units.h"
#include "client/ovctl/cli.h"
#include "client/ovctl/files/expand.h"
#include "client/ovctl/output/from_json.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/output/wrap.h"
#include "kernels/contract/guard_name.h"
#include "proto/frame.h"

#define BLANKS " \t"
#define MAX_KEYS (OP_MAX_ATTRS + OVD_MAX_SCALARS)

/*
 * Fields that are specific to one daemon, or repeat others. They are left out, so that equal
 * denials from different nodes make equal lines.
 */
static const char *const LOCAL_FIELDS[] = {"hits", "foreign", "keys", NULL};

/* Copies a denial without its LOCAL_FIELDS, or the name of its user, whom the uid gives. */
static json_t *without_local_fields(const json_t *denial)
{
    json_t *copy = json_deep_copy(denial);

    for (const char *const *name = LOCAL_FIELDS; *name; name++)
        json_object_del(copy, *name);
    json_object_del(json_object_get(copy, "guard"), "user");
    return copy;
}

static int read_version(char *rest, struct error *err)
{
    const char *word = strtok_r(rest, BLANKS, &rest);
    int64_t version;

    if (!word || units_parse_count(word, &version, err))
        return error_set(err, ERR_INVALID, "expected `version %d`", LIST_FILE_VERSION);
    if (version != LIST_FILE_VERSION)
        return error_set(err, ERR_VERSION, "the file has version %s: this release reads version %d",
                         word, LIST_FILE_VERSION);
    return 0;
}

static int read_denial(const char *text, size_t line, struct list_file *file, struct error *err)
{
    json_error_t problem;
    json_t *given = json_loads(text, JSON_REJECT_DUPLICATES, &problem);
    ProtobufCMessage *denial;

    if (!given)
        return error_set(err, ERR_INVALID, "the denial is not JSON: %s", problem.text);

    json_t *object = without_local_fields(given);
    int rc = from_json_message(object, &ovd__denial__descriptor, &denial, err);
    file->denials = alloc_resize(file->denials, file->denial_count + 1, sizeof *file->denials);
    file->denials[file->denial_count++] = (struct list_file_denial){line, (Ovd__Denial *)denial};
    json_decref(object);
    json_decref(given);
    return rc;
}

static int add_shapes(const struct shape *shapes, size_t count, size_t line, struct list_file *file,
                      struct error *err)
{
    if (file->shape_count + count > line + LIST_FILE_MAX_EXPANSION)
        return error_set(err, ERR_LIMIT, "the ranges and lists stand for over %d shapes",
                         LIST_FILE_MAX_EXPANSION);
    file->shapes = alloc_resize(file->shapes, file->shape_count + count, sizeof *file->shapes);
    for (size_t i = 0; i < count; i++)
        file->shapes[file->shape_count++] = (struct list_file_shape){line, shapes[i]};
    return 0;
}

/* A line is a guard's if it has all of a guard's keys, or some and a name that is no typo. */
static bool is_of_guard(const char *name, char *const *keys, size_t count, struct shape *shape)
{
    struct error ignored;
    struct call call;

    if (shape_parse_keys(&guard_op_any, keys, count, shape, &call, &ignored))
        return false;
    if (shape_has_class(shape))
        return !guard_op_find(guard_name_bare(name), &shape->op, &ignored);
    return guard_name_is_deliberate(name) && !guard_name_find_op(name, &shape->op, &ignored);
}

static int read_shape(const char *name, char *rest, size_t line, struct list_file *file,
                      struct error *err)
{
    char *keys[MAX_KEYS];
    size_t count = 0, pairs = 0, shape_count = 0;
    struct shape *shapes = NULL, of_guard;
    const struct op *op;
    int rc = op_find(name, &op, err);

    for (char *key; (key = strtok_r(rest, BLANKS, &rest)) && *key != '#'; keys[count++] = key) {
        if (count == MAX_KEYS)
            return rc ? rc : error_set(err, ERR_LIMIT, "there are more than %d keys", MAX_KEYS);
        pairs += strchr(key, '=') != NULL;
    }
    if (rc && is_of_guard(name, keys, count, &of_guard)) {
        if (shape_has_class(&of_guard))
            return add_shapes(&of_guard, 1, line, file, err);
        file->partial_guard_count++;
        return 0;
    }
    if (!rc)
        rc = expand_keys(op, keys, count, &shapes, &shape_count, err);
    if (!rc) {
        rc = add_shapes(shapes, shape_count, line, file, err);
    } else if (pairs && pairs == count) {
        if (!file->unusable_count++)
            error_format(&file->first_unusable, ERR_IN_FILE, "%zu: %s", line, err->message);
        rc = 0;
    }
    free(shapes);
    return rc;
}

static int read_entry(char *text, size_t line, struct list_file *file, struct error *err)
{
    /* A byte order mark may begin any line, since files can be concatenated. */
    char *rest = text + text_byte_order_mark_size(text);
    const char *word = strtok_r(rest, BLANKS, &rest);

    if (!word || *word == '#')
        return 0;
    if (strcmp(word, "version") == 0)
        return read_version(rest, err);
    if (strcmp(word, "denial") == 0)
        return read_denial(rest, line, file, err);
    return read_shape(word, rest, line, file, err);
}

/* Reads a line into text + start. Returns the bytes read, 0 at the end, or a negative code. */
static int read_line(FILE *stream, char text[LIST_FILE_LINE_LIMIT_BYTES + 1], int start,
                     struct error *err)
{
    int length = start, byte;

    while ((byte = getc(stream)) != EOF && byte != '\n' && byte != '\r') {
        if (byte == '\0')
            return error_set(err, ERR_INVALID, "there is a NUL byte: save the file as UTF-8");
        if (length == LIST_FILE_LINE_LIMIT_BYTES)
            return error_set(err, ERR_LIMIT, "the line is over the limit of %d KiB",
                             LIST_FILE_LINE_LIMIT_BYTES >> 10);
        text[length++] = (char)byte;
    }
    text[length] = '\0';
    if (byte == '\r' && (byte = getc(stream)) != '\n')
        ungetc(byte, stream);
    if (ferror(stream))
        return error_set(err, ERR_SYSTEM, "%m");
    return length - start + (byte != EOF);
}

/* As read_line, but joins lines that end in a backslash, as a wrapped shape does. Counts *lines. */
static int read_joined_lines(FILE *stream, char text[LIST_FILE_LINE_LIMIT_BYTES + 1], size_t *lines,
                             struct error *err)
{
    for (int start = 0, total = 0;;) {
        int taken = read_line(stream, text, start, err);
        int end = start + (int)strnlen(text + start, taken > 0 ? (size_t)taken : 0);

        ++*lines;
        if (taken < 0)
            return taken;
        total += taken;
        if (end == start || text[end - 1] != '\\' || strchr(text + start, '#') ||
            total > LIST_FILE_LINE_LIMIT_BYTES)
            return total;
        start = end - 1;
    }
}

static int too_large(const char *path, struct error *err)
{
    return error_set(err, ERR_IN_FILE, "%s: the file is over the limit of %d GiB: split it", path,
                     LIST_FILE_LIMIT_BYTES >> 30);
}

int list_file_read(FILE *stream, const char *path, struct list_file *file, struct error *err)
{
    char text[LIST_FILE_LINE_LIMIT_BYTES + 1];
    size_t total_bytes = 0, lines = 0;

    *file = (struct list_file){0};
    while (total_bytes <= LIST_FILE_LIMIT_BYTES) {
        size_t line = lines + 1;
        int taken = read_joined_lines(stream, text, &lines, err);

        if (taken == 0)
            return 0;
        if (taken < 0 || read_entry(text, line, file, err))
            return error_set(err, ERR_IN_FILE, "%s:%zu: %s", path, line, err->message);
        total_bytes += (size_t)taken;
    }
    return too_large(path, err);
}

int list_file_load(const char *path, struct list_file *file, struct error *err)
{
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    struct stat info;

    *file = (struct list_file){0};
    if (!stream)
        return error_set(err, ERR_NOT_FOUND, "%s: %m", path);

    int rc = fstat(fileno(stream), &info) == 0 && info.st_size > LIST_FILE_LIMIT_BYTES
                 ? too_large(path, err)
                 : list_file_read(stream, path, file, err);
    if (stream != stdin)
        fclose(stream);
    return rc;
}

void list_file_clear(struct list_file *file)
{
    for (size_t i = 0; i < file->denial_count; i++)
        frame_free(file->denials[i].denial);
    free(file->denials);
    free(file->shapes);
    *file = (struct list_file){0};
}

static bool parse_shape_text(const char *op, const char *keys, struct shape *shape)
{
    struct error ignored;
    struct call call;

    if (guard_op_find_or_native(op, &shape->op, &ignored))
        return false;
    if (op_is_guard(shape->op))
        return !shape_pattern_text(shape->op, keys, shape, &ignored) && shape_has_class(shape);
    if (shape_example_text(shape->op, keys, &call, &ignored))
        return false;
    *shape = shape_of(&call);
    return true;
}

bool list_file_parse_shape(const char *op, const json_t *keys, struct shape *shape)
{
    char *text = print_to_string(keys);
    bool valid = parse_shape_text(op, text, shape);

    free(text);
    return valid;
}

static void write_shape(FILE *stream, const json_t *item)
{
    json_t *brief = to_json_with_brief_shape(item), *keys = json_object_get(brief, "shape");
    const char *op = member_string(item, "op", "");
    char *text = print_to_string(keys);
    struct shape shape;

    /* A shape that could not be read back is commented out, or it would make the file invalid. */
    if (list_file_parse_shape(op, keys, &shape) ||
        (list_file_parse_shape(op, json_object_get(item, "shape"), &shape) &&
         op_is_guard(shape.op))) {
        bool is_keyword = strcmp(op, "version") == 0 || strcmp(op, "denial") == 0;
        char *line = alloc_format("%s%s %s", is_keyword ? GUARD_NAME_PREFIX : "", op, text);

        wrap_write(stream, wrap_limit(stream), "", line);
        free(line);
    } else {
        fprintf(stream, "# %s %s\n", op, text);
    }
    free(text);
    json_decref(brief);
}

void list_file_write_shapes(FILE *stream, const json_t *shapes)
{
    json_t *item;
    size_t i;

    fprintf(stream, "version %d\n", LIST_FILE_VERSION);
    json_array_foreach (shapes, i, item)
        write_shape(stream, item);
}

void list_file_write_denial(FILE *stream, const json_t *denial)
{
    json_t *portable = without_local_fields(denial), *shown = json_object(), *value;
    const char *name;

    json_object_foreach (portable, name, value) {
        if (!json_is_null(value) && !json_is_false(value))
            json_object_set(shown, name, value);
    }
    json_decref(portable);
    fputs("denial ", stream);
    json_dumpf(shown, stream, 0);
    fputc('\n', stream);
    json_decref(shown);
}
