/* Reads members of JSON objects. A member of another type, or of a NULL object, is missing. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

static inline const char *member_string(const json_t *object, const char *key, const char *fallback)
{
    const char *text = json_string_value(json_object_get(object, key));

    return text ? text : fallback;
}

/* These three give 0 or false for a member that is missing. */
static inline long long member_integer(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static inline double member_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static inline bool member_is_true(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

/* Frees `object`, and returns a new reference to its member, or NULL. */
static inline json_t *member_take(json_t *object, const char *key)
{
    json_t *member = json_incref(json_object_get(object, key));

    json_decref(object);
    return member;
}
