/* Writes an override's files to a new folder. Unless they fail, both call `send` once. */
#pragma once

#include "daemon/registry/registry.h"
#include "offline.pb-c.h"

/* ERR_INVALID means that the request's name, op or back end is wrong. */
int copy_starter(const struct registry *registry, const Ovd__NewOverride *request,
                 void (*send)(Ovd__Folder *folder), struct error *err);

int copy_sources(const char *state, const Ovd__RecoverOverride *request,
                 void (*send)(Ovd__Folder *folder), struct error *err);
