/* Writes safetensors files. */
#include <endian.h>
#include <jansson.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "client/ovctl/files/output_file.h"
#include "client/ovctl/files/safetensors.h"
#include "kernels/contract/call.h"

#define DATA_ALIGN_BYTES 8

/* The format allows no gaps. Only this order keeps every tensor aligned, for readers that mmap. */
static int widest_first(const void *a, const void *b)
{
    const struct safetensors_tensor *first = a, *second = b;

    return ovd_dtype_bytes(second->operand->dtype) - ovd_dtype_bytes(first->operand->dtype);
}

/* The header is padded with spaces to align the data. The caller frees it. */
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

struct contents {
    const struct safetensors_tensor *tensors;
    size_t count;
};

static int write_contents(FILE *stream, void *context, struct error *err)
{
    const struct contents *contents = context;
    char *header = make_header(contents->tensors, contents->count);
    uint64_t length = htole64(strlen(header));

    (void)err;
    fwrite(&length, sizeof length, 1, stream);
    fputs(header, stream);
    for (size_t i = 0; i < contents->count; i++) {
        const struct safetensors_tensor *tensor = &contents->tensors[i];
        if (call_operand_bytes(tensor->operand))
            fwrite(tensor->data, 1, call_operand_bytes(tensor->operand), stream);
    }
    free(header);
    return 0;
}

int safetensors_write(const char *path, struct safetensors_tensor *tensors, size_t count,
                      struct error *err)
{
    qsort(tensors, count, sizeof *tensors, widest_first);
    return output_file_write(path, write_contents, &(struct contents){tensors, count}, err);
}
