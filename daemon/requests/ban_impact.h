/* The calls that a ban would stop, judged by what its override has served. */
#pragma once

#include "daemon/policy/pattern.h"
#include "daemon/store/activity.h"

/* Sets reply->traffic, which then needs traffic_free. */
void traffic_find(const struct activity *activity, const char *override,
                  const struct op_filter *pattern, Ovd__Denials *reply);
void traffic_free(Ovd__Denials *reply);
