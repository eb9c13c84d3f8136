/*
 * Turns protobuf messages and shapes into JSON. Every answer is built as JSON, and then printed
 * either as it is or as text. Each function that returns JSON returns a new reference.
 */
#pragma once

#include <jansson.h>
#include <protobuf-c/protobuf-c.h>
#include <time.h>

#include "kernels/contract/shape.h"

/*
 * An object with a member for each field. Times become RFC 3339 text, or null for 0. Lists of
 * attributes, counters and scalars become objects.
 *
 * Some messages get more. A proof gains its bandwidth. A client and a fault gain their user's name.
 * A call takes the form that files/callfile.h reads. A `shape_class` becomes `shape` and `keys`,
 * which is the text that `deny add` takes. A denial gains `keys` too.
 */
json_t *to_json_message(const ProtobufCMessage *message);

/* Sanitized, with newlines and tabs kept. Null for NULL or "". */
json_t *to_json_text(const char *text);

/* Null for an infinity or NaN, which JSON cannot express. */
json_t *to_json_real(double value);

/* Null for 0. */
json_t *to_json_time(time_t seconds);

json_t *to_json_shape(const struct shape *shape);

/* The shape as KEY=VALUE text, with the range of token counts of its class, as in m=65..128. */
json_t *to_json_class_keys(const struct shape *shape);

/*
 * A copy of an object that has an `op`, with a shorter `shape` for tables. That keeps the sizes,
 * the dtype and values that are not the default, with any ranges from `keys`.
 */
json_t *to_json_with_brief_shape(const json_t *object);

/* Whether to_json_message shows this field as a time, and this list as an object. */
bool to_json_is_time(const ProtobufCFieldDescriptor *field);
bool to_json_is_by_name(const ProtobufCFieldDescriptor *field);
