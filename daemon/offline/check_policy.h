/*
 * `ovctl policy check`: validates a policy file, and reports its warnings and what it would choose
 * for given shapes.
 */
#pragma once

#include "daemon/registry/registry.h"
#include "offline.pb-c.h"

/* On success it has called `send` once, with a report that is only borrowed. */
int check_policy(const struct registry *registry, const Ovd__CheckPolicy *request,
                 void (*send)(Ovd__PolicyReport *report), struct error *err);
