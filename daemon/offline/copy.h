/* Copies an override to a new, self-contained folder. On success, `send` is called once. */
#pragma once

#include "daemon/registry/registry.h"
#include "offline.pb-c.h"

/* For `ovctl override new`. ERR_INVALID means that the name, op or back end is wrong. */
int copy_starter(const struct registry *registry, const Ovd__NewOverride *request,
                 void (*send)(Ovd__Folder *folder), struct error *err);

/* For `ovctl deny repro`: copies a denied override from the archive in the `state` folder. */
int copy_sources(const char *state, const Ovd__RecoverOverride *request,
                 void (*send)(Ovd__Folder *folder), struct error *err);
