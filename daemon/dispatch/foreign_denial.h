/* Tells whether a stored denial is foreign: about a device, user or code that this daemon lacks. */
#pragma once

#include "daemon/dispatch/dispatcher.h"

/* What a foreign denial is for, such as "another device". NULL if the denial applies here. */
const char *foreign_denial_why(struct dispatcher *dispatcher, const Ovd__Denial *denial);
