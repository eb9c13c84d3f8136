/* Checks that a reply answers its request, and turns an error reply into an error code. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "ovd.pb-c.h"

/* Copies the daemon's error to *err, and returns its code, which is never 0. */
int reply_error(const Ovd__Error *error, struct error *err);

/* 0 if the reply's body answers the request. Otherwise the reply's error, or ERR_PROTOCOL. */
int reply_check(const Ovd__Reply *reply, const Ovd__Request *request, struct error *err);

bool reply_may_carry_fd(const Ovd__Reply *reply);
