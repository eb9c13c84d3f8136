#include "client/ovctl/output/from_json.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "client/ovctl/output/to_json.h"
#include "kernels/contract/dtype.h"
#include "ovd.pb-c.h"

static int expected(const char *what, struct error *err)
{
    return error_set(err, ERR_INVALID, "expected %s", what);
}

/* The time is formatted again and compared, since timegm would accept the 31st of February. */
static int read_time(const json_t *value, int64_t *seconds, struct error *err)
{
    struct tm utc = {0};

    *seconds = json_is_string(value) && strptime(json_string_value(value), "%FT%TZ", &utc)
                   ? timegm(&utc)
                   : 0;

    json_t *again = to_json_time(*seconds);
    bool same = json_equal(again, value);
    json_decref(again);
    return same ? 0 : expected("a time in UTC, as in \"2026-01-31T09:30:00Z\"", err);
}

static int read_integer(const json_t *value, int64_t min, int64_t max, int64_t *number,
                        struct error *err)
{
    *number = json_integer_value(value);
    if (!json_is_integer(value))
        return expected("a whole number", err);
    if (*number < min || *number > max)
        return error_set(err, ERR_INVALID, "%lld is out of range", (long long)*number);
    return 0;
}

/* Infinities and NaN come as text, since JSON has no number for them. */
static int read_real(const json_t *value, double *number, struct error *err)
{
    const char *text = json_string_value(value);
    char *end = NULL;

    *number = text ? strtod(text, &end) : json_number_value(value);
    return json_is_number(value) || (text && end != text && !*end) ? 0 : expected("a number", err);
}

/* Every part is allocated as in an unpacked message, so that frame_free can take it. */
/* NOLINTBEGIN(misc-no-recursion): the schema has no recursive message. */
static int read_value(const json_t *value, const ProtobufCFieldDescriptor *field, void *values,
                      size_t i, struct error *err)
{
    const char *text = json_string_value(value);
    int64_t number = 0;
    int rc;

    switch (field->type) {
    case PROTOBUF_C_TYPE_STRING:
        ((char **)values)[i] = alloc_string(text ? text : "");
        return text ? 0 : expected("text in quotes", err);
    case PROTOBUF_C_TYPE_MESSAGE:
        return from_json_message(value, field->descriptor, &((ProtobufCMessage **)values)[i], err);
    case PROTOBUF_C_TYPE_BOOL:
        ((protobuf_c_boolean *)values)[i] = json_is_true(value);
        return json_is_boolean(value) ? 0 : expected("true or false", err);
    case PROTOBUF_C_TYPE_DOUBLE:
        return read_real(value, &((double *)values)[i], err);
    case PROTOBUF_C_TYPE_ENUM:
        ((int *)values)[i] = text ? dtype_parse(text) : 0;
        return ((int *)values)[i] ? 0 : expected("a dtype", err);
    case PROTOBUF_C_TYPE_UINT32:
        rc = read_integer(value, 0, UINT32_MAX, &number, err);
        ((uint32_t *)values)[i] = (uint32_t)number;
        return rc;
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_UINT64:
        if (to_json_is_time(field))
            return read_time(value, &((int64_t *)values)[i], err);
        return read_integer(value, field->type == PROTOBUF_C_TYPE_INT64 ? INT64_MIN : 0, INT64_MAX,
                            &((int64_t *)values)[i], err);
    default:
        return expected("no value", err);
    }
}

/* Turns {N: V, ...} back into [{"name": N, other: V}, ...]. */
static json_t *as_pairs(const json_t *object, const ProtobufCFieldDescriptor *field)
{
    json_t *list = json_array(), *value;
    const char *name;

    json_object_foreach ((json_t *)object, name, value) {
        const char *other = field->descriptor != &ovd__attribute__descriptor ? "value"
                            : json_is_string(value)                          ? "word"
                                                                             : "number";
        json_array_append_new(list, json_pack("{ss sO}", "name", name, other, value));
    }
    return list;
}

static int read_list(const json_t *value, const ProtobufCFieldDescriptor *field, void **values,
                     size_t *count, struct error *err)
{
    bool by_name = to_json_is_by_name(field);

    if (by_name ? !json_is_object(value) : !json_is_array(value))
        return expected(by_name ? "an object" : "a list", err);

    json_t *list = by_name ? as_pairs(value, field) : json_incref((json_t *)value);
    int rc = 0;
    *values = alloc_zeroed(json_array_size(list), sizeof(int64_t));
    for (; !rc && *count < json_array_size(list); ++*count)
        rc = read_value(json_array_get(list, *count), field, *values, *count, err);
    json_decref(list);
    return rc;
}

static int read_member(const json_t *value, const ProtobufCFieldDescriptor *field,
                       ProtobufCMessage *message, struct error *err)
{
    void *member = (char *)message + field->offset;
    void *quantifier = (char *)message + field->quantifier_offset;

    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        return read_list(value, field, member, quantifier, err);
    if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF)
        *(uint32_t *)quantifier = field->id;
    return read_value(value, field, member, 0, err);
}

int from_json_message(const json_t *object, const ProtobufCMessageDescriptor *type,
                      ProtobufCMessage **message, struct error *err)
{
    const char *name;
    json_t *value;

    *message = alloc_zeroed(1, type->sizeof_message);
    protobuf_c_message_init(type, *message);
    if (!json_is_object(object))
        return expected("an object", err);
    json_object_foreach ((json_t *)object, name, value) {
        const ProtobufCFieldDescriptor *field =
            protobuf_c_message_descriptor_get_field_by_name(type, name);

        if (!field)
            return error_set(err, ERR_INVALID, "unknown field '%.80s'", name);
        if (!json_is_null(value) && read_member(value, field, *message, err))
            return error_set(err, ERR_INVALID, "%s: %s", name, err->message);
    }
    return 0;
}
/* NOLINTEND(misc-no-recursion) */
