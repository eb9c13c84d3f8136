/* Messages from JSON: the reverse of view_message, for a denial and what it holds. */
#pragma once

#include <jansson.h>
#include <protobuf-c/protobuf-c.h>

#include "base/error.h"

/*
 * A member that is null or missing leaves its field empty, and an unknown one is an error. The
 * caller frees *message with frame_free, whatever the result.
 */
int unview_message(const json_t *object, const ProtobufCMessageDescriptor *type,
                   ProtobufCMessage **message, struct error *err);
