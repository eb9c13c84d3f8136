/*
 * What a policy holds against an override that is not at fault: its code, or its speed. This is
 * worked out at each decision, so an edit of the policy lifts it, and its denial is only a record.
 */
#pragma once

#include "daemon/dispatch/known_call.h"

/* For an attempt that has a variant. Sets its objection and, if that is on record, its denial. */
bool objection_find(struct attempt *attempt);

/* Puts the objection on record, if it has one that is not. */
void objection_record(struct attempt *attempt);
