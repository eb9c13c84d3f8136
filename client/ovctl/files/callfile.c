#include "client/ovctl/files/callfile.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/text.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"

#define CALLFILE_LIMIT_BYTES (64 << 10)

static int parse_numbers(const json_t *list, const char *key, size_t count, long long *numbers,
                         struct error *err)
{
    bool valid = count >= 1 && count <= OVD_MAX_RANK && json_array_size(list) == count;

    for (size_t i = 0; valid && i < count; i++) {
        valid = json_is_integer(json_array_get(list, i));
        numbers[i] = json_integer_value(json_array_get(list, i));
    }
    return valid ? 0
                 : error_set(err, ERR_INVALID,
                             "%s: expected a whole number for each of 1 to %d dimensions", key,
                             OVD_MAX_RANK);
}

static int parse_tensor(json_t *tensor, size_t number, struct call *call, struct error *err)
{
    json_t *sizes, *strides = NULL;
    long long size[OVD_MAX_RANK];
    const char *name, *dtype, *same_as = NULL;
    json_int_t offset = 0;
    json_error_t problem;

    if (json_unpack_ex(tensor, &problem, JSON_STRICT, "{ss ss so s?o s?I s?s}", "name", &name,
                       "dtype", &dtype, "sizes", &sizes, "strides", &strides, "offset", &offset,
                       "same_as", &same_as))
        return error_set(err, ERR_INVALID, "tensors[%zu]: %s", number, problem.text);
    if (!dtype_parse(dtype))
        return error_set(err, ERR_INVALID, "tensor '%.80s': '%.80s' is not a dtype", name, dtype);

    size_t rank = json_array_size(sizes);
    if (parse_numbers(sizes, "sizes", rank, size, err))
        return error_set(err, ERR_INVALID, "tensor '%.80s': %s", name, err->message);

    struct ovd_layout layout = layout_contiguous((long long)rank, size);
    if (strides && parse_numbers(strides, "strides", rank, layout.stride, err))
        return error_set(err, ERR_INVALID, "tensor '%.80s': %s", name, err->message);
    return call_set_tensor(call, name, dtype_parse(dtype), &layout,
                           (struct place){number, (uint64_t)offset}, err);
}

/* JSON has no number for "inf" or "nan", so those come as text. */
static int parse_scalar(const char *name, const json_t *value, struct call *call, struct error *err)
{
    const char *text = json_string_value(value);
    char *end = NULL;
    double number = text ? strtod(text, &end) : json_number_value(value);

    if (text ? end == text || *end : !json_is_number(value))
        return error_set(err, ERR_INVALID, "scalar '%.80s' is not a number", name);
    return call_set_scalar(call, name, number, err);
}

int callfile_parse(json_t *json, struct call *call, struct error *err)
{
    json_t *tensors, *scalars = NULL, *item;
    json_error_t problem;
    const struct op *op;
    const char *name;
    size_t i;

    if (json_unpack_ex(json, &problem, JSON_STRICT, "{ss so s?o}", "op", &name, "tensors", &tensors,
                       "scalars", &scalars))
        return error_set(err, ERR_INVALID, "%s", problem.text);
    if (!json_is_array(tensors) || (scalars && !json_is_object(scalars)))
        return error_set(err, ERR_INVALID, "expected a list of tensors, and an object of scalars");
    if (op_find(name, &op, err))
        return err->code;
    call_init(call, op);
    json_array_foreach (tensors, i, item) {
        if (parse_tensor(item, i, call, err))
            return err->code;
    }
    json_array_foreach (tensors, i, item) {
        const char *same_as = member_string(item, "same_as", NULL);
        if (same_as && call_set_same_as(call, member_string(item, "name", ""), same_as, err))
            return err->code;
    }
    json_object_foreach (scalars, name, item) {
        if (parse_scalar(name, item, call, err))
            return err->code;
    }
    return call_check(call, err);
}

int callfile_read(const char *path, struct call *call, struct error *err)
{
    json_error_t problem;
    size_t size;
    char *text;

    if (file_read(path, CALLFILE_LIMIT_BYTES, &text, &size, err))
        return err->code;

    size_t skip = text_byte_order_mark_size(text);
    json_t *json = json_loadb(text + skip, size - skip, JSON_REJECT_DUPLICATES, &problem);
    free(text);
    if (!json)
        return error_set(err, ERR_INVALID, "%s:%d:%d: %s", path, problem.line, problem.column,
                         problem.text);

    int rc = callfile_parse(json, call, err);
    json_decref(json);
    return rc ? error_set(err, ERR_INVALID, "%s: %s", path, err->message) : 0;
}

void callfile_print(const json_t *json)
{
    static const struct column SCALARS[] = {{"scalars", "scalars"}, {NULL}};
    json_t *tensor;
    size_t i;

    json_array_foreach (json_object_get(json, "tensors"), i, tensor) {
        char *sizes = print_to_string(json_object_get(tensor, "sizes"));
        char *strides = print_to_string(json_object_get(tensor, "strides"));
        const char *same_as = member_string(tensor, "same_as", "");

        print_field(i ? "" : "tensors", "%s: %s [%s], strides [%s], offset %lld%s%s",
                    member_string(tensor, "name", ""), member_string(tensor, "dtype", ""), sizes,
                    strides, member_integer(tensor, "offset"), *same_as ? ", same as " : "",
                    same_as);
        free(sizes);
        free(strides);
    }
    print_fields(json, SCALARS);
}
