/*
 * A guard's call whose answer is known. Python would take several microseconds to find that out, so
 * _guard/serving/dispatcher.py leaves its answers here, and is called only when none will do.
 */
#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>

#include "guard_backward.h"
#include "guard_key.h"
#include "guard_visit.h"
#include "session.h"
#include "steps.h"

namespace shim::guard
{

/* How to serve an exact call. It is Entry in _guard/serving/site.py, and needs the GIL. */
struct Entry {
    ovd_guard_lease *lease;
    uint64_t *tally;
    uint64_t first_step, first_recomputed_step; /* calls in earlier steps go to Python */
    uint64_t last_step;                         /* in which it has served */
    int64_t calls_left;                         /* before one goes to Python, to be audited */
    int32_t is_leased;                          /* else the call is declined */
    int32_t runs_kernel;                        /* a library's may run with no lease */
    int32_t gpu;
    int32_t needs_contiguous_gradients;
};

/* The items of the tuple that a guard's two functions have as `self`. */
enum { ANSWERS, VARYING, DECIDE, RECOVER, KERNEL, REFERENCE };

/* An answer is a tuple that starts with its entry's address. */
enum { ENTRY };

template <typename T> static T &pointee(PyObject *tuple, ssize_t item)
{
    return *static_cast<T *>(PyLong_AsVoidPtr(PyTuple_GetItem(tuple, item)));
}

static PyObject *serve(PyObject *self, PyObject *answer, PyObject *args, PyObject *kwargs)
{
    python::Object held = python::hold(answer);
    const Entry &entry = pointee<Entry>(answer, ENTRY);
    PyObject *target = PyTuple_GetItem(self, entry.runs_kernel ? KERNEL : REFERENCE);

    ovd_guard_count(entry.lease);
    ++*entry.tally;
    if (!entry.is_leased)
        return PyObject_Call(target, args, kwargs);

    c10::Device device = entry.gpu == OVD_HOST
                             ? c10::Device(at::kCPU)
                             : c10::Device(at::kCUDA, static_cast<c10::DeviceIndex>(entry.gpu));
    uint64_t first_node = at::sequence_number::peek(), epoch = session_epoch();
    ForwardVisit visit(entry.lease);
    PyObject *result = PyObject_Call(target, args, kwargs);

    visit.close();
    if (epoch == session_epoch()) {
        follow(entry.lease, device);
        if (result)
            hook_backward(entry.lease, device, result, first_node,
                          entry.needs_contiguous_gradients);
    }
    if (result)
        return result;

    Pause pause;
    return PyObject_CallFunction(PyTuple_GetItem(self, RECOVER), "OOOO",
                                 python::take_exception().get(), answer, args, kwargs);
}

/* Whether the entry holds for this call. If so, it notes the call. */
static bool admits(Entry &entry, steps::CallStep at)
{
    bool is_recomputed = at.flags & OVD_CALL_RECOMPUTED;

    if (at.step && at.step < (is_recomputed ? entry.first_recomputed_step : entry.first_step))
        return false;
    if (!entry.calls_left || !ovd_guard_is_current(session_client(), entry.lease))
        return false;
    /* Under warm(), a declined call has to wait, or to count as missed. */
    if (!entry.is_leased && session_warming().left_us.load(std::memory_order_relaxed))
        return false;
    entry.calls_left--;
    entry.last_step = std::max(entry.last_step, at.step);
    return true;
}

/* Takes the call's args and kwargs. */
static PyObject *call(PyObject *self, PyObject *const *given, ssize_t)
{
    bool deterministic = at::globalContext().deterministicAlgorithms();
    python::Object key =
        key_of(given[0], given[1], pointee<uint64_t>(self, VARYING), deterministic);

    if (!key)
        return nullptr;

    steps::CallStep at = steps::of_call(deterministic);
    PyObject *answer = PyDict_GetItem(PyTuple_GetItem(self, ANSWERS), key.get());
    if (answer && admits(pointee<Entry>(answer, ENTRY), at))
        return serve(self, answer, given[0], given[1]);

    Pause pause;
    return PyObject_CallFunction(PyTuple_GetItem(self, DECIDE), "OOOKii", given[0], given[1],
                                 key.get(), static_cast<unsigned long long>(at.step),
                                 (at.flags & OVD_CALL_WAIT_BRIEFLY) != 0,
                                 (at.flags & OVD_CALL_RECOMPUTED) != 0);
}

/* Takes an answer, and the call's args and kwargs. */
static PyObject *call_with(PyObject *self, PyObject *const *given, ssize_t)
{
    return serve(self, given[0], given[1], given[2]);
}

} // namespace shim::guard

extern "C" {

OVD_API void ovd_torch_learn_tensors(PyObject *sample, const void *impl, PyObject *parameter,
                                     PyObject *size)
{
    shim::guard::learn_tensors(sample, impl, parameter, size);
}

/* Makes a guard's `call`, or with `takes_answer` its `call_with`. */
OVD_API PyObject *ovd_torch_new_guard_function(PyObject *self, bool takes_answer)
{
    static PyMethodDef call = {"call", shim::guard::call, shim::python::FASTCALL, nullptr};
    static PyMethodDef call_with = {"call_with", shim::guard::call_with, shim::python::FASTCALL,
                                    nullptr};

    return PyCFunction_NewEx(takes_answer ? &call_with : &call, self, nullptr);
}

/* For a call whose step has kept another kernel than the daemon's choice. Ends the step soon. */
OVD_API void ovd_torch_note_outdated(bool is_denied)
{
    if (is_denied)
        shim::steps::after_denial();
    else if (!at::globalContext().deterministicAlgorithms())
        shim::steps::after_call(true);
}
}
