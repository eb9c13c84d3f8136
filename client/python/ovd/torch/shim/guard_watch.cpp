/*
 * Checks, before each call of a guard, that the settings which its functions read are those that it
 * was identified with. _guard/functions/watch.py lists them, and is called when one has changed.
 */
#include "guard_watch.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <utility>

#include "guard_key.h"
#include "guard_visit.h"

namespace shim::watch
{

/* How many of a state's later checks each call makes. */
constexpr int64_t CHECKS_IN_TURN = 8;

/* As _Current in watch.py. */
struct Watch {
    State *state;
    PyObject *handle;            /* of its owner */
    uint64_t thread, first_node; /* autograd's numbers, when `state` took over */
    PyObject *hooks;             /* those for saved tensors at the last call; only compared */
};

/* The items of the tuple that the function has as `self`. */
enum { WATCH, ON_CHANGE, UNPACK };

/* A borrowed reference to what the place holds now, or NULL. */
static PyObject *value_at(const Check &check)
{
    PyObject *key, *value = nullptr;
    ssize_t position = check.position;

    switch (check.kind) {
    case Kind::ITEM:
        /* An item seldom moves, and a lookup would touch more memory. */
        if (PyDict_Next(check.holder, &position, &key, &value) && key == check.key)
            return value;
        return PyDict_GetItem(check.holder, check.key);
    case Kind::CODE:
        return PyFunction_GetCode(check.holder);
    case Kind::INDEX:
        return position < PyList_Size(check.holder) ? PyList_GetItem(check.holder, position)
                                                    : nullptr;
    case Kind::CELL:
        value = PyCell_Get(check.holder);
        break;
    default:
        value = PyObject_GenericGetAttr(check.holder, check.key);
        if (!value)
            PyErr_Clear();
    }
    Py_DecRef(value); /* the holder has another reference */
    return value;
}

/* A hash of what an identity holds of a tensor. It is never 0. */
static uint64_t signature(PyObject *object)
{
    const c10::TensorImpl *tensor = guard::tensor_of(object);

    if (!tensor || tensor->has_symbolic_sizes_strides() || tensor->is_nested())
        return 1;

    uint64_t hash = static_cast<uint64_t>(tensor->dtype().toScalarType());
    hash = hash << 2 | static_cast<uint64_t>(tensor->is_cpu()) << 1 | tensor->requires_grad();
    for (int64_t size : tensor->sizes())
        hash = (hash + 1) * 0x9e3779b97f4a7c15 + static_cast<uint64_t>(size);
    return hash << 1 | 1;
}

/* A job may assign an equal number, string or tuple before each call. */
/* NOLINTNEXTLINE(misc-no-recursion): it is as deep as `expected`, which cannot hold itself. */
static bool is_equal(PyObject *found, PyObject *expected)
{
    if (found == expected)
        return true;

    PyObject *type = python::type_of(found);
    if (type != python::type_of(expected))
        return false;
    if (type == &PyLong_Type || type == &PyFloat_Type || type == &PyUnicode_Type)
        return PyObject_RichCompareBool(found, expected, python::EQUAL) == 1;
    if (!(PyType_GetFlags(type) & python::IS_TUPLE) ||
        python::tuple_size(found) != python::tuple_size(expected))
        return false;
    for (size_t i = 0; i < python::tuple_size(found); i++) {
        if (!is_equal(python::tuple_item(found, i), python::tuple_item(expected, i)))
            return false;
    }
    return true;
}

static bool fails(const Check &check)
{
    if (check.kind == Kind::DICT_SIZE)
        return PyDict_Size(check.holder) != check.position;
    if (check.kind == Kind::LENGTH)
        return PyObject_Size(check.holder) != check.position;

    PyObject *found = value_at(check);
    if (found && check.tensor)
        return python::type_of(found) != check.value || signature(found) != check.tensor;
    return !found || !is_equal(found, check.value);
}

bool has_changed(const State &state)
{
    return std::any_of(state.checks, state.checks + state.always, fails);
}

static bool seems_unchanged(State &state)
{
    int64_t begin = state.always + state.turn, end = std::min(begin + CHECKS_IN_TURN, state.count);

    if (has_changed(state) || std::any_of(state.checks + begin, state.checks + end, fails))
        return false;
    state.turn = end == state.count ? 0 : end - state.always;
    return true;
}

/* A checkpoint that is not reentrant has a function of its own for packing saved tensors. */
static PyObject *innermost_hooks()
{
    const auto &stack = at::SavedTensorDefaultHooks::get_tls_state().stack;

    return stack.empty() ? nullptr : stack.top().first.ptr(&stack.top().first.pyinterpreter());
}

/* Takes a call's args and kwargs, and makes it in the current state. */
static PyObject *serve(PyObject *self, PyObject *const *given, ssize_t)
{
    const Watch &watch = python::data_of<Watch>(python::tuple_item(self, WATCH));

    if (watch.state->can_be_put_back && at::GradMode::is_enabled())
        return call_keeping_settings(*watch.state, watch.handle, python::tuple_item(self, UNPACK),
                                     given);
    return PyObject_Vectorcall(python::hold(watch.state->call).get(), given, 2, nullptr);
}

/* As serve(), but it first checks the settings. */
static PyObject *call(PyObject *self, PyObject *const *given, ssize_t)
{
    Watch &watch = python::data_of<Watch>(python::tuple_item(self, WATCH));
    PyObject *hooks = innermost_hooks(), *last_hooks = std::exchange(watch.hooks, hooks);
    auto node = hooks ? torch::autograd::get_current_node() : nullptr;
    /* The call may then recompute one that another state served. */
    bool is_in_older_node =
        node && node->thread_id() == watch.thread && node->sequence_nr() < watch.first_node;

    if (!is_in_older_node && seems_unchanged(*watch.state))
        return serve(self, given, 2);

    guard::Pause pause;
    unsigned long long thread = node ? node->thread_id() : 0,
                       number = node ? node->sequence_nr() : 0;
    return PyObject_CallFunction(
        python::tuple_item(self, ON_CHANGE), "OO(KK)(KK)i", given[0], given[1],
        static_cast<unsigned long long>(at::RecordFunction::currentThreadId()),
        static_cast<unsigned long long>(at::sequence_number::peek()), thread, number,
        hooks && hooks == last_hooks);
}

/* Notes where a dict has the item, and the signature of a tensor. */
static void complete(Check &check)
{
    PyObject *key, *value;

    for (ssize_t at = 0, next = 0;
         check.kind == Kind::ITEM && PyDict_Next(check.holder, &next, &key, &value); at = next) {
        if (key == check.key) {
            check.position = at;
            break;
        }
    }
    value = check.tensor ? value_at(check) : nullptr;
    if (value)
        check.tensor = signature(value);
}

} // namespace shim::watch

extern "C" {

/* Makes `call`, or without `checks` `serve`. */
OVD_API PyObject *ovd_torch_new_watch_function(PyObject *self, bool checks)
{
    static PyMethodDef serve = {"serve", shim::watch::serve, shim::python::FASTCALL, nullptr};
    static PyMethodDef call = {"watched_call", shim::watch::call, shim::python::FASTCALL, nullptr};

    return PyCFunction_NewEx(checks ? &call : &serve, self, nullptr);
}

OVD_API void ovd_torch_complete_checks(shim::watch::State *state)
{
    std::for_each_n(state->checks, state->count, shim::watch::complete);
}

/* The index of the first of a state's checks from `start` on that fails, or -1. */
OVD_API int ovd_torch_find_change(const shim::watch::State *state, int start)
{
    auto *end = state->checks + state->count;
    auto *found = std::find_if(state->checks + start, end, shim::watch::fails);

    return found == end ? -1 : static_cast<int>(found - state->checks);
}
}
