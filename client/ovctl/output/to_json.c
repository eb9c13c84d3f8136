#include "client/ovctl/output/to_json.h"

#include <math.h>
#include <pwd.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "base/units.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/guard_op.h"
#include "ovd.pb-c.h"

json_t *to_json_text(const char *text)
{
    if (!text || !*text)
        return json_null();

    char *copy = text_sanitize(alloc_string(text), true);
    json_t *value = json_string(copy);
    free(copy);
    return value;
}

json_t *to_json_real(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

bool to_json_is_time(const ProtobufCFieldDescriptor *field)
{
    static const char *const TIMES[] = {"created", "expires", "loaded", "seen", "started"};

    for (size_t i = 0; i < ARRAY_COUNT(TIMES); i++) {
        if (strcmp(field->name, TIMES[i]) == 0)
            return true;
    }
    return false;
}

json_t *to_json_time(time_t seconds)
{
    char text[UNITS_TEXT_BYTES];

    return to_json_text(seconds ? units_format_date(seconds, text) : "");
}

/* An infinity or NaN becomes text, not null, so that the call can be read back. */
static json_t *to_json_scalar(double value)
{
    return isfinite(value) ? json_real(value) : json_sprintf("%g", value);
}

/* Turns "m=8 dtype=f32" into an object. The text may come from a client, so no op is assumed. */
static json_t *to_json_keys(const char *keys)
{
    char *copy = text_sanitize(alloc_string(keys), false), *rest = copy;
    json_t *object = json_object();

    for (char *value; (value = strtok_r(rest, " ", &rest));) {
        const char *name = strsep(&value, "=");
        struct error ignored;
        int64_t number;

        if (value)
            json_object_set_new(object, name,
                                units_parse_count(value, &number, &ignored) ? to_json_text(value)
                                                                            : json_integer(number));
    }
    free(copy);
    return object;
}

static void set_class(json_t *object, const char *class)
{
    char keys[SHAPE_TEXT_BYTES];

    json_object_set_new(object, "shape", to_json_keys(class));
    json_object_set_new(object, "keys", to_json_text(shape_format_class_text(class, keys)));
    json_object_del(object, "shape_class");
}

/* A denial's keys. One of a whole class gets the class's range, not only the shape that failed. */
static json_t *to_json_denial_keys(const json_t *denial)
{
    char *text = print_to_string(json_object_get(denial, "shape")), keys[SHAPE_TEXT_BYTES];
    struct error ignored;
    const struct op *op;
    struct shape shape;
    bool is_class = strcmp(member_string(denial, "scope", ""), "class") == 0 &&
                    !guard_op_find_or_native(member_string(denial, "op", ""), &op, &ignored) &&
                    !shape_pattern_text(op, text, &shape, &ignored);
    json_t *value = to_json_text(is_class ? shape_format_with_class(&shape, keys) : text);

    free(text);
    return value;
}

static json_t *to_json_user(uid_t uid)
{
    const struct passwd *user = getpwuid(uid);

    return user ? to_json_text(user->pw_name) : json_sprintf("%u", uid);
}

/* Adds and removes members, for the messages whose JSON is not just their fields. */
static json_t *adapt(const ProtobufCMessage *message, json_t *object)
{
    const ProtobufCMessageDescriptor *type = message->descriptor;

    if (type == &ovd__proof__descriptor) {
        const Ovd__Proof *proof = (const Ovd__Proof *)message;
        json_object_set_new(object, "gb_per_s",
                            to_json_real((double)proof->bytes / proof->kernel_us / 1e3));
    } else if (type == &ovd__scalar__descriptor) {
        json_object_set_new(object, "value", to_json_scalar(((const Ovd__Scalar *)message)->value));
    } else if (type == &ovd__tensor__descriptor) {
        int dtype = ((const Ovd__Tensor *)message)->dtype;
        json_object_set_new(object, "dtype",
                            to_json_text(dtype_valid(dtype) ? dtype_name(dtype) : ""));
        json_object_del(object, "buffer");
        if (!*((const Ovd__Tensor *)message)->same_as)
            json_object_del(object, "same_as");
    } else if (type == &ovd__client__descriptor) {
        json_object_set_new(object, "user", to_json_user(((const Ovd__Client *)message)->uid));
    } else if (type == &ovd__denial__descriptor) {
        json_object_set_new(object, "keys", to_json_denial_keys(object));
        json_object_del(object, "terms");
    } else if (type == &ovd__guard_owner__descriptor) {
        json_object_set_new(object, "user", to_json_user(((const Ovd__GuardOwner *)message)->uid));
    } else if (type == &ovd__candidate__descriptor) {
        if (*((const Ovd__Candidate *)message)->shape_class)
            set_class(object, ((const Ovd__Candidate *)message)->shape_class);
        json_object_del(object, "shape_class");
    } else if (type == &ovd__holding__descriptor) {
        set_class(object, ((const Ovd__Holding *)message)->shape_class);
    } else if (type == &ovd__traffic__descriptor) {
        set_class(object, ((const Ovd__Traffic *)message)->shape_class);
    } else if (type == &ovd__fault__descriptor) {
        const Ovd__Fault *fault = (const Ovd__Fault *)message;
        json_object_set_new(object, "user", to_json_user(fault->uid));
        set_class(object, fault->shape_class);
    } else if (type == &ovd__shape_activity__descriptor) {
        const Ovd__ShapeActivity *row = (const Ovd__ShapeActivity *)message;
        set_class(object, row->shape_class);
        json_object_set_new(object, "example", to_json_keys(row->example));
        json_object_set_new(object, "speedup", to_json_real(row->speedup > 0 ? row->speedup : NAN));
        json_object_set_new(object, "share_overridden",
                            to_json_real((double)row->overridden / (double)row->calls));
    } else if (type == &ovd__run__descriptor) {
        return json_pack("{sO sO sO}", "op", json_object_get(object, "op"), "tensors",
                         json_object_get(object, "tensors"), "scalars",
                         json_object_get(object, "scalars"));
    }
    return json_incref(object);
}

/* The schema has no recursive message, so its depth bounds this recursion. */
/* NOLINTBEGIN(misc-no-recursion) */
static json_t *to_json_value(const ProtobufCFieldDescriptor *field, const void *values, size_t i)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_STRING:
        return to_json_text(((char *const *)values)[i]);
    case PROTOBUF_C_TYPE_MESSAGE:
        return to_json_message(((ProtobufCMessage *const *)values)[i]);
    case PROTOBUF_C_TYPE_BOOL:
        return json_boolean(((const protobuf_c_boolean *)values)[i]);
    case PROTOBUF_C_TYPE_DOUBLE:
        return to_json_real(((const double *)values)[i]);
    case PROTOBUF_C_TYPE_INT32:
        return json_integer(((const int32_t *)values)[i]);
    case PROTOBUF_C_TYPE_UINT32:
        return json_integer(((const uint32_t *)values)[i]);
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_UINT64: {
        int64_t number = ((const int64_t *)values)[i];
        return to_json_is_time(field) ? to_json_time(number) : json_integer(number);
    }
    default:
        return json_null();
    }
}

/* Turns [{"name": N, other: V}, ...] into {N: V, ...}, and takes the list's reference. */
static json_t *by_name(json_t *list)
{
    json_t *object = json_object(), *pair, *value;
    const char *key;
    size_t i;

    json_array_foreach (list, i, pair) {
        json_object_foreach (pair, key, value) {
            if (strcmp(key, "name") != 0)
                json_object_set(object, member_string(pair, "name", ""), value);
        }
    }
    json_decref(list);
    return object;
}

bool to_json_is_by_name(const ProtobufCFieldDescriptor *field)
{
    return field->descriptor == &ovd__attribute__descriptor ||
           field->descriptor == &ovd__counter__descriptor ||
           field->descriptor == &ovd__scalar__descriptor;
}

static json_t *to_json_list(const ProtobufCFieldDescriptor *field, const void *values, size_t count)
{
    json_t *list = json_array();

    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, to_json_value(field, values, i));
    return to_json_is_by_name(field) ? by_name(list) : list;
}

json_t *to_json_message(const ProtobufCMessage *message)
{
    if (!message)
        return json_null();

    json_t *object = json_object();
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        const void *member = (const char *)message + field->offset;
        /* The length of a list, or the number of the field that a oneof holds. */
        const void *quantifier = (const char *)message + field->quantifier_offset;

        if (field->label == PROTOBUF_C_LABEL_REPEATED)
            json_object_set_new(
                object, field->name,
                to_json_list(field, *(void *const *)member, *(const size_t *)quantifier));
        else if (!(field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) ||
                 *(const uint32_t *)quantifier == field->id)
            json_object_set_new(object, field->name, to_json_value(field, member, 0));
    }

    json_t *adapted = adapt(message, object);
    json_decref(object);
    return adapted;
}
/* NOLINTEND(misc-no-recursion) */

json_t *to_json_shape(const struct shape *shape)
{
    json_t *object = json_object();

    for (int i = 0; i < shape->op->attr_count; i++) {
        const struct op_attr *attr = &shape->op->attrs[i];
        int64_t value = shape->values[i];
        json_object_set_new(object, attr->name,
                            attr->words ? json_string(attr->words[value]) : json_integer(value));
    }
    return object;
}

json_t *to_json_class_keys(const struct shape *shape)
{
    char keys[SHAPE_TEXT_BYTES];

    return json_string(shape_format_with_class(shape, keys));
}

json_t *to_json_with_brief_shape(const json_t *object)
{
    const json_t *shape = json_object_get(object, "shape");
    const char *keys = member_string(object, "keys", NULL);
    json_t *copy = json_copy((json_t *)object);
    json_t *brief = keys ? to_json_keys(keys) : json_copy((json_t *)shape);
    struct error ignored;
    const struct op *op;

    json_object_set_new(copy, "shape", brief);
    if (op_find(member_string(object, "op", ""), &op, &ignored))
        return copy;
    for (int i = 0; i < op->attr_count; i++) {
        const struct op_attr *attr = &op->attrs[i];
        const json_t *value = json_object_get(shape, attr->name);
        int source = op_attr_source(op, i);

        if (!(attr->words || attr->alignment) || !attr->fallback ||
            strcmp(attr->name, "dtype") == 0)
            continue;

        json_t *default_value = source >= 0
                                    ? json_incref(json_object_get(shape, op->attrs[source].name))
                                : attr->words ? json_string(attr->fallback)
                                              : json_integer(strtol(attr->fallback, NULL, 10));
        if (json_equal(value, default_value))
            json_object_del(brief, attr->name);
        json_decref(default_value);
    }
    return copy;
}
