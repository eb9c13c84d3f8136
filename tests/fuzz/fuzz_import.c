/*
 * The reader of the files that `import` and `warm` take, and the daemon's check of their denials.
 * An input is such a file. It is also taken as a packed denial, as any client can send those.
 */
#include "client/ovctl/cli.h"
#include "client/ovctl/files/list_file.h"
#include "client/ovctl/output/to_json.h"
#include "daemon/denials/import.h"
#include "tests/fuzz/fuzz.h"

#define PATH "fleet.txt"

static int read_bytes(struct bytes bytes, struct list_file *file, struct error *err)
{
    FILE *stream = fmemopen((void *)bytes.data, bytes.size, "r");
    int rc = list_file_read(stream, PATH, file, err);

    fclose(stream);
    return rc;
}

/* Writes as `export` does, and reads that back. */
static struct list_file exported(void (*write)(FILE *, const json_t *), json_t *entry)
{
    struct list_file file;
    struct error err;
    char *text;
    size_t size;
    FILE *stream = open_memstream(&text, &size);

    write(stream, entry);
    fclose(stream);

    int rc = read_bytes((struct bytes){(uint8_t *)text, size}, &file, &err);
    assert(!rc);
    free(text);
    json_decref(entry);
    return file;
}

/* A shape that keys cannot give is written as a comment, but none may come back as another. */
static void check_shape(const struct shape *shape)
{
    struct list_file again =
        exported(list_file_write_shapes,
                 json_pack("[{ss so}]", "op", shape->op->name, "shape", to_json_shape(shape)));

    assert(shape_has_class(shape) && again.shape_count <= 1);
    if (again.shape_count)
        assert(memcmp(&again.shapes[0].shape, shape, sizeof *shape) == 0);
    list_file_clear(&again);
}

static bool is_accepted(const Ovd__Denial *denial, char id[STORE_ID_BYTES])
{
    struct error err;
    int rc = import_check(denial, id, &err);

    if (rc) {
        assert(rc < 0 && *err.message);
        return false;
    }
    assert(database_is_id(id) && *denial->override && fuzz_is_printable(denial->override));

    Ovd__Denial without_script = *denial;
    without_script.script = "";
    assert(ovd__denial__get_packed_size(&without_script) <= IMPORT_DENIAL_LIMIT_BYTES);
    return true;
}

/* What one node has taken must pass from it to the next, and be the same denial there. */
static void check_denial(const Ovd__Denial *read)
{
    char id[STORE_ID_BYTES], id_again[STORE_ID_BYTES];
    Ovd__Denial stored = *read;

    if (!is_accepted(read, id))
        return;
    stored.id = id;

    struct list_file again = exported(list_file_write_denial, to_json_message(&stored.base));
    assert(again.denial_count == 1 && is_accepted(again.denials[0].denial, id_again));
    assert(strcmp(id, id_again) == 0 && again.denials[0].denial->expires == stored.expires);
    list_file_clear(&again);
}

static void check_packed(const uint8_t *data, size_t size)
{
    Ovd__Denial *denial = ovd__denial__unpack(NULL, size, data);
    char id[STORE_ID_BYTES];

    if (denial && is_accepted(denial, id)) {
        json_t *listed = to_json_message(&denial->base);
        assert(json_is_object(listed));
        json_decref(listed);
    }
    frame_free(denial);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct list_file file;
    struct error err;
    int rc = read_bytes((struct bytes){data, size}, &file, &err);

    if (rc) {
        fuzz_check_refusal(rc, &err, PATH ":");
        assert(rc == ERR_IN_FILE);
        assert(strtoul(err.message + strlen(PATH ":"), NULL, 10) - 1 < size);
    }
    for (size_t i = 0; !rc && i < file.shape_count; i++)
        check_shape(&file.shapes[i].shape);
    for (size_t i = 0; !rc && i < file.denial_count; i++)
        check_denial(file.denials[i].denial);
    list_file_clear(&file);
    check_packed(data, size);
    return 0;
}
