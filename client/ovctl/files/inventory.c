#include "client/ovctl/files/inventory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "base/text.h"
#include "base/units.h"
#include "client/ovctl/cli.h"
#include "client/ovctl/files/expand.h"
#include "client/ovctl/output/from_json.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/output/wrap.h"
#include "proto/frame.h"

#define BLANKS " \t"
#define MAX_KEYS (OP_MAX_ATTRS + OVD_MAX_SCALARS)

/* These are one daemon's own, or repeat others. Equal denials make equal lines without them. */
static const char *const LOCAL_FIELDS[] = {"hits", "foreign", "keys", NULL};

static int read_version(char *rest, struct error *err)
{
    const char *word = strtok_r(rest, BLANKS, &rest);
    int64_t version;

    if (!word || units_parse_count(word, &version, err))
        return error_set(err, ERR_INVALID, "expected `version %d`", INVENTORY_VERSION);
    if (version != INVENTORY_VERSION)
        return error_set(err, ERR_VERSION, "the file has version %s: this release reads version %d",
                         word, INVENTORY_VERSION);
    return 0;
}

static int read_denial(const char *text, size_t line, struct inventory *inventory,
                       struct error *err)
{
    json_error_t mistake;
    json_t *object = json_loads(text, JSON_REJECT_DUPLICATES, &mistake);
    ProtobufCMessage *denial;

    if (!object)
        return error_set(err, ERR_INVALID, "the denial is not JSON: %s", mistake.text);
    for (const char *const *name = LOCAL_FIELDS; *name; name++)
        json_object_del(object, *name);

    int rc = unview_message(object, &ovd__denial__descriptor, &denial, err);
    inventory->denials =
        alloc_resize(inventory->denials, inventory->denial_count + 1, sizeof *inventory->denials);
    inventory->denials[inventory->denial_count++] =
        (struct inventory_denial){line, (Ovd__Denial *)denial};
    json_decref(object);
    return rc;
}

static int add_shapes(const struct shape *shapes, size_t count, size_t line,
                      struct inventory *inventory, struct error *err)
{
    if (inventory->shape_count + count > line + INVENTORY_MAX_EXPANSION)
        return error_set(err, ERR_LIMIT, "the ranges and lists stand for over %d shapes",
                         INVENTORY_MAX_EXPANSION);
    inventory->shapes =
        alloc_resize(inventory->shapes, inventory->shape_count + count, sizeof *inventory->shapes);
    for (size_t i = 0; i < count; i++)
        inventory->shapes[inventory->shape_count++] = (struct inventory_shape){line, shapes[i]};
    return 0;
}

static int read_shape(const char *name, char *rest, size_t line, struct inventory *inventory,
                      struct error *err)
{
    char *keys[MAX_KEYS];
    size_t count = 0, pairs = 0, shape_count = 0;
    struct shape *shapes = NULL;
    const struct op *op;
    int rc = op_find(name, &op, err);

    for (char *key; (key = strtok_r(rest, BLANKS, &rest)) && *key != '#'; keys[count++] = key) {
        if (count == MAX_KEYS)
            return rc ? rc : error_set(err, ERR_LIMIT, "there are more than %d keys", MAX_KEYS);
        pairs += strchr(key, '=') != NULL;
    }
    if (!rc)
        rc = expand_keys(op, keys, count, &shapes, &shape_count, err);
    if (!rc) {
        rc = add_shapes(shapes, shape_count, line, inventory, err);
    } else if (pairs && pairs == count) {
        if (!inventory->strange_count++)
            error_format(&inventory->first_strange, ERR_IN_FILE, "%zu: %s", line, err->message);
        rc = 0;
    }
    free(shapes);
    return rc;
}

static int read_entry(char *text, size_t line, struct inventory *inventory, struct error *err)
{
    /* On any line, as files are joined end to end. */
    char *rest = text + text_byte_order_mark_size(text);
    const char *word = strtok_r(rest, BLANKS, &rest);

    if (!word || *word == '#')
        return 0;
    if (strcmp(word, "version") == 0)
        return read_version(rest, err);
    if (strcmp(word, "denial") == 0)
        return read_denial(rest, line, inventory, err);
    return read_shape(word, rest, line, inventory, err);
}

/* Gives the bytes that it took, which are 0 at the end, or a negative code. */
static int read_line(FILE *stream, char text[INVENTORY_LINE_LIMIT_BYTES + 1], int start,
                     struct error *err)
{
    int length = start, byte;

    while ((byte = getc(stream)) != EOF && byte != '\n' && byte != '\r') {
        if (byte == '\0')
            return error_set(err, ERR_INVALID, "there is a NUL byte: save the file as UTF-8");
        if (length == INVENTORY_LINE_LIMIT_BYTES)
            return error_set(err, ERR_LIMIT, "the line is over the limit of %d KiB",
                             INVENTORY_LINE_LIMIT_BYTES >> 10);
        text[length++] = (char)byte;
    }
    text[length] = '\0';
    if (byte == '\r' && (byte = getc(stream)) != '\n')
        ungetc(byte, stream);
    if (ferror(stream))
        return error_set(err, ERR_SYSTEM, "%m");
    return length - start + (byte != EOF);
}

/* The same, but joins the lines of a shape that a terminal has shown wrapped, and counts them. */
static int read_joined_lines(FILE *stream, char text[INVENTORY_LINE_LIMIT_BYTES + 1], size_t *lines,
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
            total > INVENTORY_LINE_LIMIT_BYTES)
            return total;
        start = end - 1;
    }
}

static int too_large(const char *path, struct error *err)
{
    return error_set(err, ERR_IN_FILE, "%s: the file is over the limit of %d GiB: split it", path,
                     INVENTORY_LIMIT_BYTES >> 30);
}

int inventory_read(FILE *stream, const char *path, struct inventory *inventory, struct error *err)
{
    char text[INVENTORY_LINE_LIMIT_BYTES + 1];
    size_t total_bytes = 0, lines = 0;

    *inventory = (struct inventory){0};
    while (total_bytes <= INVENTORY_LIMIT_BYTES) {
        size_t line = lines + 1;
        int taken = read_joined_lines(stream, text, &lines, err);

        if (taken == 0)
            return 0;
        if (taken < 0 || read_entry(text, line, inventory, err))
            return error_set(err, ERR_IN_FILE, "%s:%zu: %s", path, line, err->message);
        total_bytes += (size_t)taken;
    }
    return too_large(path, err);
}

int inventory_load(const char *path, struct inventory *inventory, struct error *err)
{
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    struct stat info;

    *inventory = (struct inventory){0};
    if (!stream)
        return error_set(err, ERR_NOT_FOUND, "%s: %m", path);

    int rc = fstat(fileno(stream), &info) == 0 && info.st_size > INVENTORY_LIMIT_BYTES
                 ? too_large(path, err)
                 : inventory_read(stream, path, inventory, err);
    if (stream != stdin)
        fclose(stream);
    return rc;
}

void inventory_clear(struct inventory *inventory)
{
    for (size_t i = 0; i < inventory->denial_count; i++)
        frame_free(inventory->denials[i].denial);
    free(inventory->denials);
    free(inventory->shapes);
    *inventory = (struct inventory){0};
}

bool inventory_takes(const char *op, const json_t *keys, struct shape *shape)
{
    char *text = print_to_string(keys);
    struct error ignored;
    struct call call;
    bool valid =
        !op_find(op, &shape->op, &ignored) && !shape_example_text(shape->op, text, &call, &ignored);

    if (valid)
        *shape = shape_of(&call);
    free(text);
    return valid;
}

static void write_shape(FILE *stream, const json_t *item)
{
    json_t *brief = view_with_brief_shape(item), *keys = json_object_get(brief, "shape");
    const char *op = view_string(item, "op", "");
    char *text = print_to_string(keys);
    struct shape shape;

    /* A line that could not be read again would spoil the file. */
    if (inventory_takes(op, keys, &shape)) {
        char *line = alloc_format("%s %s", op, text);
        wrap_write(stream, wrap_limit(stream), "", line);
        free(line);
    } else {
        fprintf(stream, "# %s %s\n", op, text);
    }
    free(text);
    json_decref(brief);
}

void inventory_write_shapes(FILE *stream, const json_t *shapes)
{
    json_t *item;
    size_t i;

    fprintf(stream, "version %d\n", INVENTORY_VERSION);
    json_array_foreach (shapes, i, item)
        write_shape(stream, item);
}

void inventory_write_denial(FILE *stream, const json_t *denial)
{
    json_t *shown = json_object(), *value;
    const char *name;

    json_object_foreach ((json_t *)denial, name, value) {
        if (!json_is_null(value) && !json_is_false(value))
            json_object_set(shown, name, value);
    }
    for (const char *const *local = LOCAL_FIELDS; *local; local++)
        json_object_del(shown, *local);
    fputs("denial ", stream);
    json_dumpf(shown, stream, 0);
    fputc('\n', stream);
    json_decref(shown);
}
