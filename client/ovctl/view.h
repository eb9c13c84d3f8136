/* Messages and shapes as JSON, the form that every answer takes before it is printed. */
#pragma once

#include <jansson.h>
#include <protobuf-c/protobuf-c.h>

#include "kernels/shape.h"

/*
 * An object with a member for each field. Times become RFC 3339 text, or null for 0, and lists of
 * attributes, counters and scalars become objects. A proof gains its bandwidth, a client and a
 * fault their user's name, and a call takes the form that callfile.h reads. The class of a fault or
 * a holding becomes its `shape`. Like the next four, it returns a new reference.
 */
json_t *view_message(const ProtobufCMessage *message);

/* Sanitized, with newlines and tabs kept. Null for NULL or "". */
json_t *view_text(const char *text);

/* Null if it is not finite, which JSON cannot say. */
json_t *view_real(double value);

json_t *view_shape(const struct shape *shape);

/* The same objects, in order of `created` and then of `id`. */
json_t *view_oldest_first(const json_t *list);

/* A member's text, or `fallback` if it is null or missing. */
const char *view_string(const json_t *object, const char *key, const char *fallback);
long long view_integer(const json_t *object, const char *key);
double view_number(const json_t *object, const char *key);
