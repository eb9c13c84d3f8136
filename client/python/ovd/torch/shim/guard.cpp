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
    int32_t may_compile; /* in its next call, which is the first with these sizes */
};

/* The items of the tuple that a guard's functions have as `self`. */
enum { ANSWERS, VARYING, DECIDE, RECOVER, KERNEL, REFERENCE };

/* An answer is a tuple that starts with its entry, and holds the entry's lease. */
static Entry &entry_of(PyObject *answer)
{
    return python::data_of<Entry>(python::tuple_item(answer, 0));
}

[[gnu::cold, gnu::noinline]] static PyObject *recover(PyObject *self, PyObject *answer,
                                                      PyObject *args, PyObject *kwargs)
{
    Pause pause;

    return PyObject_CallFunction(python::tuple_item(self, RECOVER), "OOOO",
                                 python::take_exception().get(), answer, args, kwargs);
}

[[gnu::cold, gnu::noinline]] static PyObject *
decide(PyObject *self, PyObject *key, steps::CallStep at, PyObject *args, PyObject *kwargs)
{
    Pause pause;

    return PyObject_CallFunction(python::tuple_item(self, DECIDE), "OOOKii", args, kwargs, key,
                                 static_cast<unsigned long long>(at.step),
                                 (at.flags & OVD_CALL_WAIT_BRIEFLY) != 0,
                                 (at.flags & OVD_CALL_RECOMPUTED) != 0);
}

static PyObject *serve(PyObject *self, PyObject *answer, PyObject *args, PyObject *kwargs)
{
    python::Object held = python::hold(answer);
    Entry &entry = entry_of(answer);
    PyObject *target = python::tuple_item(self, entry.runs_kernel ? KERNEL : REFERENCE);

    ovd_guard_count(entry.lease);
    ++*entry.tally;
    if (!entry.is_leased)
        return PyObject_Call(target, args, kwargs);

    c10::Device device = entry.gpu == OVD_HOST
                             ? c10::Device(at::kCPU)
                             : c10::Device(at::kCUDA, static_cast<c10::DeviceIndex>(entry.gpu));
    uint64_t first_node = at::sequence_number::peek();
    bool may_compile = std::exchange(entry.may_compile, 0);
    ForwardVisit visit(entry.lease, may_compile);
    PyObject *result = PyObject_Call(target, args, kwargs);

    visit.close();
    if (visit.is_in_session()) {
        follow(entry.lease, device);
        if (result && at::sequence_number::peek() != first_node)
            hook_backward(entry.lease, device, result, first_node, entry.needs_contiguous_gradients,
                          may_compile);
    }
    return result ? result : recover(self, answer, args, kwargs);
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

/*
 * Takes the call's args and kwargs. If a function follows them, a call that has no answer here is
 * passed to that.
 *
 * A kernel's host code leaves the processor's caches cold, so the time goes with the number of
 * cache lines and pages that this touches. Hence it is kept in one piece, apart from its rare
 * paths.
 */
[[gnu::hot, gnu::flatten]] static PyObject *call(PyObject *self, PyObject *const *given,
                                                 ssize_t count)
{
    PyObject *args = given[0], *kwargs = given[1];
    bool deterministic = at::globalContext().deterministicAlgorithms();
    auto varying = python::data_of<uint64_t>(python::tuple_item(self, VARYING));
    python::Object key = key_of(args, kwargs, varying, deterministic);

    if (!key)
        return nullptr;

    PyObject *answer = PyDict_GetItemWithError(python::tuple_item(self, ANSWERS), key.get());
    if (!answer && count > 2)
        return PyObject_Call(given[2], args, kwargs);

    steps::CallStep at = steps::of_call(deterministic);
    if (answer && admits(entry_of(answer), at)) [[likely]]
        return serve(self, answer, args, kwargs);
    return decide(self, key.get(), at, args, kwargs);
}

/* Takes an answer, and the call's args and kwargs. */
static PyObject *call_with(PyObject *self, PyObject *const *given, ssize_t)
{
    return serve(self, given[0], given[1], given[2]);
}

} // namespace shim::guard

extern "C" {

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
