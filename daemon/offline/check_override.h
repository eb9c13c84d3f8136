/* `ovctl override check`: builds one override for call after call, and gives each build a trial. */
#pragma once

#include "base/error.h"
#include "offline.pb-c.h"

struct check;

/*
 * On success, each of these two has called `send` once, with a report that is only borrowed.
 * ERR_INVALID means that the request's architecture is wrong.
 */

/* Finds the override, among those in the request's folders, and the device. */
int check_open(const Ovd__OfflineRequest *request, void (*send)(Ovd__OverrideReport *report),
               struct check **opened, struct error *err);

/* `data_fd` is the memory that the request's offsets are in, or -1. It is borrowed. */
int check_call(struct check *check, const Ovd__CheckCall *request, int data_fd,
               void (*send)(Ovd__ShapeReport *report), struct error *err);

/* Accepts NULL. */
void check_close(struct check *check);
