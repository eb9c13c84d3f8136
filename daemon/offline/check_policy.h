/* Checking a policy file: whether it is valid, what is amiss in it, and what it says of shapes. */
#pragma once

#include "daemon/registry/registry.h"
#include "offline.pb-c.h"

/* On success, `send` has had the report. */
int review_policy(const struct registry *registry, const Ovd__CheckPolicy *request,
                  void (*send)(Ovd__PolicyReport *report), struct error *err);
