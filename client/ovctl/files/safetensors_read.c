/* Reads safetensors files strictly: the tensors must fill the data exactly, with no overlap. */
#include <endian.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/text.h"
#include "client/ovctl/files/safetensors.h"
#include "kernels/contract/layout.h"

static int read_at(int fd, void *data, uint64_t size, uint64_t offset, struct error *err)
{
    for (uint64_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)data + done, size - done, (off_t)(offset + done));
        if (got < 0)
            return error_set(err, ERR_SYSTEM, "%m");
        if (got == 0)
            return error_set(err, ERR_INVALID, "truncated at byte %" PRIu64, offset + done);
        done += (uint64_t)got;
    }
    return 0;
}

static int read_header_length(int fd, uint64_t file_bytes, uint64_t *length, struct error *err)
{
    if (file_bytes < SAFETENSORS_LENGTH_BYTES)
        return error_set(err, ERR_INVALID,
                         "truncated, or not a safetensors file: it has only %" PRIu64 " bytes",
                         file_bytes);

    int rc = read_at(fd, length, sizeof *length, 0, err);
    if (rc)
        return rc;
    *length = le64toh(*length);
    if (*length > SAFETENSORS_HEADER_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT,
                         "not a safetensors file: it claims a header of %" PRIu64
                         " bytes, and the limit is %d",
                         *length, SAFETENSORS_HEADER_LIMIT_BYTES);
    if (*length > file_bytes - SAFETENSORS_LENGTH_BYTES)
        return error_set(err, ERR_INVALID,
                         "truncated: its header needs %" PRIu64 " bytes, and the file has %" PRIu64,
                         SAFETENSORS_LENGTH_BYTES + *length, file_bytes);
    return 0;
}

static int read_header(int fd, uint64_t length, json_t **header, struct error *err)
{
    char *text = alloc_zeroed(length + 1, 1);
    int rc = read_at(fd, text, length, SAFETENSORS_LENGTH_BYTES, err);
    json_error_t problem;

    if (!rc) {
        *header = json_loadb(text, length, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
        if (!*header)
            rc = error_set(err, ERR_INVALID, "the header is not valid JSON: %s", problem.text);
        else if (!json_is_object(*header))
            rc = error_set(err, ERR_INVALID, "the header is not a JSON object");
    }
    free(text);
    return rc;
}

static int parse_dtype(const char *name, int *dtype, struct error *err)
{
    char known[80] = "";

    for (*dtype = 1; safetensors_dtype_name(*dtype); ++*dtype) {
        if (strcmp(safetensors_dtype_name(*dtype), name) == 0)
            return 0;
        text_append_item(known, sizeof known, safetensors_dtype_name(*dtype));
    }
    return error_set(err, ERR_UNSUPPORTED, "has the dtype '%.40s': expected %s", name, known);
}

static int parse_shape(const json_t *shape, struct ovd_layout *layout, struct error *err)
{
    long long sizes[OVD_MAX_RANK] = {0};
    bool valid = json_is_array(shape);
    json_t *size;
    size_t i;

    json_array_foreach (shape, i, size) {
        valid = valid && json_is_integer(size) && json_integer_value(size) >= 0;
        if (i < OVD_MAX_RANK)
            sizes[i] = json_integer_value(size);
    }
    if (!valid)
        return error_set(err, ERR_INVALID, "has a shape that is not a list of whole numbers");
    *layout = layout_contiguous((long long)json_array_size(shape), sizes);
    return layout_check(layout, err);
}

static int parse_entry(json_t *spec, struct safetensors_entry *entry, struct error *err)
{
    char sizes[LAYOUT_TEXT_BYTES];
    json_error_t problem;
    json_int_t begin, end;
    const char *dtype;
    json_t *shape;

    if (json_unpack_ex(spec, &problem, 0, "{ss so s[II!]}", "dtype", &dtype, "shape", &shape,
                       "data_offsets", &begin, &end))
        return error_set(err, ERR_INVALID, "needs a dtype, a shape and two data_offsets: %s",
                         problem.text);

    int rc = parse_dtype(dtype, &entry->dtype, err);
    if (!rc)
        rc = parse_shape(shape, &entry->layout, err);
    if (rc)
        return rc;

    int64_t bytes = layout_elements(&entry->layout) * ovd_dtype_bytes(entry->dtype);
    if (begin < 0 || end < begin || end - begin != bytes)
        return error_set(err, ERR_INVALID,
                         "is %s %s, which takes %" PRId64
                         " bytes, but has data_offsets [%lld, %lld]",
                         dtype, layout_format(&entry->layout, sizes), bytes, begin, end);
    entry->begin = (uint64_t)begin;
    entry->end = (uint64_t)end;
    return 0;
}

static int parse_entries(json_t *header, struct safetensors_file *file, struct error *err)
{
    const char *name;
    json_t *spec;

    json_object_del(header, "__metadata__");
    file->entries = alloc_zeroed(json_object_size(header), sizeof *file->entries);
    json_object_foreach (header, name, spec) {
        struct safetensors_entry *entry = &file->entries[file->count++];
        entry->name = alloc_string(name);
        int rc = parse_entry(spec, entry, err);
        if (rc)
            return error_set(err, rc, "tensor '%.80s' %s", name, err->message);
    }
    return 0;
}

/* An empty tensor goes before the one that begins at the same byte. */
static int compare_places(const void *a, const void *b)
{
    const struct safetensors_entry *first = a, *second = b;

    if (first->begin != second->begin)
        return first->begin < second->begin ? -1 : 1;
    return (first->end > second->end) - (first->end < second->end);
}

static int check_coverage(struct safetensors_file *file, uint64_t data_bytes, struct error *err)
{
    uint64_t covered = 0;

    qsort(file->entries, file->count, sizeof *file->entries, compare_places);
    for (size_t i = 0; i < file->count; i++) {
        const struct safetensors_entry *entry = &file->entries[i];
        if (entry->begin < covered)
            return error_set(err, ERR_INVALID, "tensors '%.80s' and '%.80s' overlap",
                             entry[-1].name, entry->name);
        if (entry->end > data_bytes)
            return error_set(err, ERR_INVALID,
                             "truncated: tensor '%.80s' ends at byte %" PRIu64
                             " of the data, which has %" PRIu64,
                             entry->name, entry->end, data_bytes);
        if (entry->begin > covered)
            return error_set(err, ERR_INVALID, "%" PRIu64 " bytes before '%.80s' are in no tensor",
                             entry->begin - covered, entry->name);
        covered = entry->end;
    }
    if (covered < data_bytes)
        return error_set(err, ERR_INVALID, "the last %" PRIu64 " bytes are in no tensor",
                         data_bytes - covered);
    return 0;
}

static int load(struct safetensors_file *file, struct error *err)
{
    json_t *header = NULL;
    uint64_t length = 0;
    struct stat info;

    if (file->fd < 0 || fstat(file->fd, &info))
        return error_set(err, ERR_SYSTEM, "%m");
    if (!S_ISREG(info.st_mode))
        return error_set(err, ERR_INVALID, "not a regular file");

    int rc = read_header_length(file->fd, (uint64_t)info.st_size, &length, err);
    if (!rc)
        rc = read_header(file->fd, length, &header, err);
    if (!rc)
        rc = parse_entries(header, file, err);
    json_decref(header);
    file->data_start = SAFETENSORS_LENGTH_BYTES + length;
    return rc ? rc : check_coverage(file, (uint64_t)info.st_size - file->data_start, err);
}

int safetensors_open(const char *path, struct safetensors_file *file, struct error *err)
{
    /* O_NONBLOCK: a FIFO must be refused, not waited for. */
    *file = (struct safetensors_file){path, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};

    int rc = load(file, err);
    return rc ? error_set(err, rc, "%s: %s", path, err->message) : 0;
}

int safetensors_read(const struct safetensors_file *file, const struct safetensors_entry *entry,
                     void *data, struct error *err)
{
    int rc =
        read_at(file->fd, data, entry->end - entry->begin, file->data_start + entry->begin, err);

    return rc ? error_set(err, rc, "%s: %s", file->path, err->message) : 0;
}

void safetensors_close(struct safetensors_file *file)
{
    for (size_t i = 0; i < file->count; i++)
        free(file->entries[i].name);
    free(file->entries);
    if (file->fd >= 0)
        close(file->fd);
    *file = (struct safetensors_file){.fd = -1};
}
