/* The checks of a guard's settings. _guard/functions/watch.py owns them and all that they point to.
 */
#pragma once

#include <cstdint>

#include "python.h"

namespace shim::watch
{

/* As Kind in _guard/functions/settings.py. */
enum class Kind : int32_t { ITEM, INDEX, CELL, CODE, ATTRIBUTE, DICT_SIZE, LENGTH };

struct Check {
    PyObject *holder, *key;
    PyObject *value;  /* of a tensor, only its type */
    ssize_t position; /* in the holder; or the size that it must have */
    uint64_t tensor;  /* a tensor's signature(), and otherwise 0 */
    Kind kind;
};

struct State {
    Check *checks;
    int64_t always, count; /* how many checks each call makes, and how many there are */
    int64_t turn;          /* the next of the others */
    PyObject *call;
    int32_t can_be_put_back;  /* whether any setting can, for a backward pass */
    int32_t may_hold_outputs; /* see held_outputs() in watch.py */
};

/* Whether one of the checks that each call makes fails. It needs the GIL. */
bool has_changed(const State &state);

/*
 * Makes a call in that state, and sees to it that the backward pass gets the state's settings.
 * `handle` is a _Handle of watch.py, for its owner. `unpack` is the function that is to stand
 * around the job's hook for unpacking saved tensors.
 */
PyObject *call_keeping_settings(const State &state, PyObject *handle, PyObject *unpack,
                                PyObject *const *given);

} // namespace shim::watch
