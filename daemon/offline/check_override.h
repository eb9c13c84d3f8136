/* `ovctl override check`: finds the override, the device, the calls and their settings. */
#pragma once

#include "daemon/registry/registry.h"
#include "offline.pb-c.h"

/*
 * Unless it fails, it calls `send` once, with a report that is only borrowed. ERR_INVALID means
 * that the request's keys, call or architecture are wrong.
 */
int check_override(struct registry *registry, const Ovd__CheckOverride *request,
                   void (*send)(Ovd__OverrideReport *report), struct error *err);
