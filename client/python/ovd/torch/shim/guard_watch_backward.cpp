/*
 * Checks a guard's settings again before each Python node of its kernel's backward pass. If one has
 * changed, _guard/functions/earlier_values.py puts it back for as long as the node runs.
 */
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <cstring>

#include "guard_backward.h"
#include "guard_watch.h"

namespace shim::watch
{

using torch::autograd::variable_list;

/* A kernel's Python node may lie behind many of PyTorch's own. */
constexpr size_t MOST_NODES = 256;

/* A strong reference, which a thread without the GIL may drop. */
static std::shared_ptr<PyObject> share(PyObject *object, const char *last_call = nullptr)
{
    return {object, [last_call](PyObject *held) {
                if (!Py_IsInitialized())
                    return;

                python::Gil gil;
                python::KeptException exception;
                if (last_call)
                    Py_DecRef(PyObject_CallMethod(held, last_call, nullptr));
                Py_DecRef(held);
            }};
}

/*
 * The EarlierValues that are in force in a node. A node that raises runs no hook after it, so the
 * pass owns this, and withdraws them at the latest when it ends.
 */
using Applied = std::shared_ptr<PyObject>;

struct WithdrawSettings : guard::UncompiledHook<torch::autograd::FunctionPostHook> {
    variable_list operator()(const variable_list &results, const variable_list &) override
    {
        if (auto values = applied.lock())
            values->reset();
        return results;
    }

    std::weak_ptr<Applied> applied;
};

struct PutBackSettings : guard::UncompiledHook<torch::autograd::FunctionPreHook> {
    PutBackSettings(const State &checks, PyObject *owner, WithdrawSettings &hook)
        : state(checks), armed(share(python::hold(owner).release())), after(hook)
    {
    }

    variable_list operator()(const variable_list &gradients) override
    {
        python::Gil gil;

        if (!has_changed(state) || torch::autograd::get_current_graph_task_id() < 0)
            return gradients;
        if (PyObject *values = PyObject_CallMethod(armed.get(), "before_backward", nullptr)) {
            auto applied = std::make_shared<Applied>(share(values, "withdraw"));

            after.applied = applied;
            torch::autograd::Engine::get_default_engine().queue_callback([applied] {});
        } else {
            PyErr_WriteUnraisable(armed.get());
        }
        return gradients;
    }

    const State &state;
    std::shared_ptr<PyObject> armed;
    WithdrawSettings &after; /* the same node owns it */
};

/* PyTorch's header for that class needs Python's. */
static bool runs_python(const torch::autograd::Node &node)
{
    return std::strstr(typeid(node).name(), "PyNode") != nullptr;
}

/* Gives whether there were hooks for saved tensors, which must then be popped. */
static bool wrap_unpack_hook(PyObject *around)
{
    auto hooks = at::SavedTensorDefaultHooks::get_hooks();

    if (!hooks)
        return false;

    auto *interpreter = &hooks->second.pyinterpreter();
    PyObject *unpack = PyMethod_New(around, hooks->second.ptr(interpreter));
    if (unpack)
        at::SavedTensorDefaultHooks::push_hooks(hooks->first, {unpack, interpreter});
    else
        PyErr_Clear();
    return unpack != nullptr;
}

static PyObject *call_with_wrapped_hook(const State &state, PyObject *unpack,
                                        PyObject *const *given)
{
    auto pop = c10::make_scope_exit([is_wrapped = wrap_unpack_hook(unpack)] {
        if (is_wrapped)
            at::SavedTensorDefaultHooks::pop_hooks();
    });

    return PyObject_Vectorcall(state.call, given, 2, nullptr);
}

PyObject *call_keeping_settings(const State &state, PyObject *armed, PyObject *unpack,
                                PyObject *const *given)
{
    python::Object held = python::hold(armed);
    uint64_t first_node = at::sequence_number::peek();
    PyObject *result = call_with_wrapped_hook(state, unpack, given);

    /* What the forward pass itself has changed is meant for the backward pass. */
    if (!result || at::sequence_number::peek() == first_node || has_changed(state))
        return result;
    for (torch::autograd::Node *node : guard::nodes_of(result, first_node, MOST_NODES)) {
        if (runs_python(*node)) {
            auto after = std::make_unique<WithdrawSettings>();

            node->add_pre_hook(std::make_unique<PutBackSettings>(state, armed, *after));
            node->add_post_hook(std::move(after));
        }
    }
    return result;
}

} // namespace shim::watch
