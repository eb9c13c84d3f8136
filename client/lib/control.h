/* Sends any request of the protocol through libovd. ovctl uses it, by linking libovd statically. */
#pragma once

#include "ovd.h"
#include "ovd.pb-c.h"

/*
 * Sets the request's id and deadline, sends it and waits. An error reply becomes its code, with
 * the message in ovd_last_error(). Otherwise the caller frees *reply with frame_free.
 */
int control_call(ovd_client *client, Ovd__Request *request, int timeout_ms, Ovd__Reply **reply);
