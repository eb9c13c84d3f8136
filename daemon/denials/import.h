/* Validation of a denial that is imported from another node. */
#pragma once

#include "daemon/denials/denylist.h"

/* A page of denials this large still fits in a reply. */
#define IMPORT_DENIAL_LIMIT_BYTES (16 << 10)

/*
 * Checks the denial's fields, and computes from them the id to store it under. If this release
 * lacks its op or one of its keys, the denial can match nothing, and keeps its own id.
 */
int import_check(const Ovd__Denial *denial, char id[STORE_ID_BYTES], struct error *err);
