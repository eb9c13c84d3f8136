/* Starts the user's daemon when none answers, once among all the processes that ask together. */
#pragma once

#include "base/error.h"

/*
 * Succeeds once a daemon answers. A socket that $OVD_SOCKET names belongs to whoever named it, so
 * no daemon is started there. A daemon that this starts is the caller's child.
 */
int autostart_daemon(struct error *err);
