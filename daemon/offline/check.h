/* `ovctl override check`: plans and compiles an override for some shapes, and reports on each. */
#pragma once

#include "daemon/registry/registry.h"
#include "offline.pb-c.h"

/* Unless it fails, it calls `send` once, with a report that is only borrowed. */
int check_override(const struct registry *registry, const Ovd__CheckOverride *request,
                   void (*send)(Ovd__OverrideReport *report), struct error *err);
