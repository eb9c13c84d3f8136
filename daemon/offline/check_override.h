/* `ovctl override check`: builds one override for some calls, and gives each build a trial. */
#pragma once

#include "daemon/registry/registry.h"
#include "offline.pb-c.h"

/*
 * On success it has called `send` once, with a report that is only borrowed. ERR_INVALID means that
 * the request's keys, call or architecture are wrong.
 */
int check_override(struct registry *registry, const Ovd__CheckOverride *request,
                   void (*send)(Ovd__OverrideReport *report), struct error *err);
