/* Messages and shapes as JSON, the form that every answer takes before it is printed. */
#pragma once

#include <jansson.h>
#include <protobuf-c/protobuf-c.h>
#include <time.h>

#include "kernels/contract/shape.h"

/*
 * An object with a member for each field. Times become RFC 3339 text, or null for 0, and lists of
 * attributes, counters and scalars become objects. A proof gains its bandwidth, a client and a
 * fault their user's name, and a call takes the form that callfile.h reads. A `shape_class` becomes
 * a `shape`, and it and a denial gain `keys`, the text that `deny add` takes. Like every function
 * here that gives JSON, it returns a new reference.
 */
json_t *view_message(const ProtobufCMessage *message);

/* Sanitized, with newlines and tabs kept. Null for NULL or "". */
json_t *view_text(const char *text);

/* Null if it is not finite, which JSON cannot say. */
json_t *view_real(double value);

/* Null for 0. */
json_t *view_time(time_t seconds);

json_t *view_shape(const struct shape *shape);

/* The `keys` of a shape that stands for its class. */
json_t *view_with_class(const struct shape *shape);

/*
 * A copy of an object with an `op`. Its `shape` has the sizes, the dtype, and what is not usual,
 * with any ranges that its `keys` have.
 */
json_t *view_with_brief_shape(const json_t *object);

/* Whether view_message shows a field as a time, and a list as an object. */
bool view_is_time(const ProtobufCFieldDescriptor *field);
bool view_is_by_name(const ProtobufCFieldDescriptor *field);

/* The same objects, in order of `created` and then of `id`. */
json_t *view_oldest_first(const json_t *list);

/* The same, in any order. `compare` gets pointers to json_t pointers. */
json_t *view_sorted(const json_t *list, int (*compare)(const void *a, const void *b));

/* A member's text, or `fallback` if it is null or missing. */
const char *view_string(const json_t *object, const char *key, const char *fallback);
long long view_integer(const json_t *object, const char *key);
double view_number(const json_t *object, const char *key);
