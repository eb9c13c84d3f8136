/* Makes protobuf messages from JSON. It reverses to_json_message, for denials and suppositions. */
#pragma once

#include <jansson.h>
#include <protobuf-c/protobuf-c.h>

#include "base/error.h"

/*
 * A member that is null or missing leaves its field empty, and an unknown one is an error. The
 * caller frees *message with frame_free, whatever the result.
 */
int from_json_message(const json_t *object, const ProtobufCMessageDescriptor *type,
                      ProtobufCMessage **message, struct error *err);
