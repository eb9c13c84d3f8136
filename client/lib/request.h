/* Builds a request to the daemon in one expression. It lives until the end of its block. */
#pragma once

#include "ovd.pb-c.h"

/* A request with one member of its body set, as in REQUEST(STATUS, status, NOTHING). */
#define REQUEST(CASE, member, value)                                     \
    (&(Ovd__Request){PROTOBUF_C_MESSAGE_INIT(&ovd__request__descriptor), \
                     .body_case = OVD__REQUEST__BODY_##CASE, .member = (value)})
#define NOTHING (&(Ovd__Empty)OVD__EMPTY__INIT)
