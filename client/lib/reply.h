/* What a reply means for its request. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "ovd.pb-c.h"

/* The daemon's error as a code and a message. Never 0. */
int reply_error(const Ovd__Error *error, struct error *err);

/* 0 if the reply has the body that the request calls for. Else its error, or ERR_PROTOCOL. */
int reply_check(const Ovd__Reply *reply, const Ovd__Request *request, struct error *err);

bool reply_may_carry_fd(const Ovd__Reply *reply);
