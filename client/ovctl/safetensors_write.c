/* Writes safetensors files, beside their place and then renamed into it. */
#include <endian.h>
#include <fcntl.h>
#include <jansson.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "client/ovctl/safetensors.h"
#include "kernels/call.h"

#define DATA_ALIGN_BYTES 8

/* The format allows no gaps, so only this order keeps every tensor aligned for a mapping reader. */
static int widest_first(const void *a, const void *b)
{
    const struct safetensors_tensor *first = a, *second = b;

    return ovd_dtype_bytes(second->operand->dtype) - ovd_dtype_bytes(first->operand->dtype);
}

/* Padded with spaces. The caller frees it. */
static char *make_header(const struct safetensors_tensor *tensors, size_t count)
{
    json_t *header = json_object();
    json_int_t begin = 0;

    for (size_t i = 0; i < count; i++) {
        const struct ovd_operand *operand = tensors[i].operand;
        json_int_t end = begin + (json_int_t)call_operand_bytes(operand);
        json_t *shape = json_array();

        for (int d = 0; d < operand->layout.rank; d++)
            json_array_append_new(shape, json_integer(operand->layout.size[d]));
        json_object_set_new(header, operand->name,
                            json_pack("{ss so s[II]}", "dtype",
                                      safetensors_dtype_name(operand->dtype), "shape", shape,
                                      "data_offsets", begin, end));
        begin = end;
    }

    char *text = json_dumps(header, JSON_COMPACT);
    char *padded = alloc_format("%s%*s", text, (int)(-strlen(text) % DATA_ALIGN_BYTES), "");
    free(text);
    json_decref(header);
    return padded;
}

/* Sets errno when it fails. */
static bool write_contents(int fd, const struct safetensors_tensor *tensors, size_t count)
{
    char *header = make_header(tensors, count);
    uint64_t length = htole64(strlen(header));
    bool ok = file_write_all(fd, &length, sizeof length) == 0 &&
              file_write_all(fd, header, strlen(header)) == 0;

    for (size_t i = 0; ok && i < count; i++)
        ok = file_write_all(fd, tensors[i].data, call_operand_bytes(tensors[i].operand)) == 0;
    free(header);
    return ok;
}

static int failure(const char *path, struct error *err)
{
    return error_set(err, ERR_SYSTEM, "%s: cannot write: %m", path);
}

/* For /dev/null and pipes, which a rename would destroy. */
static int write_in_place(const char *path, const struct safetensors_tensor *tensors, size_t count,
                          struct error *err)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC);

    if (fd < 0)
        return failure(path, err);
    int rc = write_contents(fd, tensors, count) ? 0 : failure(path, err);
    close(fd);
    return rc;
}

static int replace(const char *path, mode_t mode, const struct safetensors_tensor *tensors,
                   size_t count, struct error *err)
{
    /* A symbolic link stays, and the file behind it is replaced. */
    char *resolved = realpath(path, NULL);
    const char *target = resolved ? resolved : path;
    char *folder = alloc_string(target);
    char *temporary = alloc_format("%s/.ovctl-XXXXXX", dirname(folder));
    int fd = mkostemp(temporary, O_CLOEXEC), rc = 0;

    if (fd < 0 || fchmod(fd, mode) || !write_contents(fd, tensors, count) || fsync(fd) ||
        rename(temporary, target))
        rc = failure(path, err);
    if (fd >= 0) {
        close(fd);
        if (rc)
            unlink(temporary);
    }
    free(temporary);
    free(folder);
    free(resolved);
    return rc;
}

static mode_t new_file_mode(void)
{
    mode_t mask = umask(0);

    umask(mask);
    return DEFFILEMODE & ~mask;
}

int safetensors_write(const char *path, struct safetensors_tensor *tensors, size_t count,
                      struct error *err)
{
    struct stat old;

    qsort(tensors, count, sizeof *tensors, widest_first);
    if (stat(path, &old))
        return replace(path, new_file_mode(), tensors, count, err);
    if (!S_ISREG(old.st_mode))
        return write_in_place(path, tensors, count, err);
    if (access(path, W_OK))
        return failure(path, err);
    return replace(path, old.st_mode & ACCESSPERMS, tensors, count, err);
}
