/* Checking a denial that comes from another node. */
#pragma once

#include "daemon/denials/denylist.h"

/* A page of denials this large still fits in a reply. */
#define IMPORT_DENIAL_LIMIT_BYTES (16 << 10)

/*
 * Gives the id that it must be stored under, which follows from its other fields. If this release
 * lacks its op or one of its keys, it can match nothing, and keeps the id that it came with.
 */
int import_check(const Ovd__Denial *denial, char id[DENIAL_ID_BYTES], struct error *err);
