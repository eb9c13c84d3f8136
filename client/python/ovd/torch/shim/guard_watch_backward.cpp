/*
 * Checks a guard's settings again before each Python node of its kernel's backward pass. If one has
 * changed, _guard/functions/earlier_values.py puts it back for as long as the node runs.
 */
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <cstring>
#include <utility>

#include "guard_backward.h"
#include "guard_visit.h"
#include "guard_watch.h"

namespace shim::watch
{

using torch::autograd::Node;
using torch::autograd::variable_list;

/* A kernel's Python node may lie behind many of PyTorch's own. */
constexpr size_t MOST_NODES = 256;

/* The _Armed that a handle stands for, or NULL if its guard is gone. */
static python::Object owner_of(PyObject *handle)
{
    python::Object owner(PyObject_Vectorcall(handle, nullptr, 0, nullptr));

    return owner.get() == &_Py_NoneStruct ? nullptr : std::move(owner);
}

/*
 * The EarlierValues that are in force in a node. A node that raises runs no hook after it, so the
 * pass owns this, and withdraws them at the latest when it ends.
 */
class Applied
{
  public:
    /* How many there are in the process. It needs the GIL, as the constructor does. */
    static inline int count;

    explicit Applied(PyObject *owner)
    {
        count++;
        values_ = PyObject_CallMethod(owner, "before_backward", nullptr);
        if (!values_) {
            count--;
            PyErr_WriteUnraisable(owner);
        }
    }

    Applied(const Applied &) = delete;

    ~Applied()
    {
        withdraw();
    }

    void withdraw()
    {
        if (!values_ || !Py_IsInitialized())
            return;

        python::Gil gil;
        python::KeptException exception;
        python::Object values(std::exchange(values_, nullptr));

        Py_DecRef(PyObject_CallMethod(values.get(), "withdraw", nullptr));
        count--;
    }

  private:
    PyObject *values_;
};

struct WithdrawSettings : guard::UncompiledHook<torch::autograd::FunctionPostHook> {
    variable_list operator()(const variable_list &results, const variable_list &) override
    {
        if (auto values = applied.lock())
            values->withdraw();
        return results;
    }

    std::weak_ptr<Applied> applied;
};

class PutBackSettings : public guard::UncompiledHook<torch::autograd::FunctionPreHook>
{
  public:
    PutBackSettings(const State &state, PyObject *handle, Node &node)
        : state_(state), handle_(python::hold(handle).release()), node_(node)
    {
    }

    ~PutBackSettings() override
    {
        if (Py_IsInitialized()) {
            python::Gil gil;
            Py_DecRef(handle_);
        }
    }

    variable_list operator()(const variable_list &gradients) override
    {
        python::Gil gil;
        python::Object owner = owner_of(handle_);

        if (owner && (Applied::count || has_changed(state_)) &&
            torch::autograd::get_current_graph_task_id() >= 0)
            apply(owner.get());
        return gradients;
    }

  private:
    /* The hook that withdraws them is added only now, which spares each forward pass the cost. */
    void apply(PyObject *owner)
    {
        auto applied = std::make_shared<Applied>(owner);

        if (!after_) {
            auto hook = std::make_unique<WithdrawSettings>();

            after_ = hook.get();
            node_.post_hooks().insert(node_.post_hooks().begin(), std::move(hook));
        }
        after_->applied = applied;
        torch::autograd::Engine::get_default_engine().queue_callback([applied] {});
    }

    const State &state_; /* valid while the handle has an owner */
    PyObject *handle_;
    Node &node_; /* which owns both hooks */
    WithdrawSettings *after_ = nullptr;
};

/* PyTorch's header for that class needs Python's. It needs the GIL. */
static bool runs_python(const Node &node)
{
    static const std::type_info *known;

    if (&typeid(node) != known && std::strstr(typeid(node).name(), "PyNode"))
        known = &typeid(node);
    return &typeid(node) == known;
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

[[gnu::noinline]] static PyObject *call_with_wrapped_hook(const State &state, PyObject *unpack,
                                                          PyObject *const *given)
{
    auto pop = c10::make_scope_exit([is_wrapped = wrap_unpack_hook(unpack)] {
        if (is_wrapped)
            at::SavedTensorDefaultHooks::pop_hooks();
    });

    return PyObject_Vectorcall(state.call, given, 2, nullptr);
}

/* Besides those of its result, a call's nodes may lie behind its arguments, or in variables. */
[[gnu::cold, gnu::noinline]] static guard::Nodes all_nodes(const State &state, PyObject *handle,
                                                           PyObject *const *given, PyObject *result,
                                                           uint64_t first)
{
    python::Object held, owner = state.may_hold_outputs ? owner_of(handle) : nullptr;

    if (owner) {
        guard::Pause pause;

        held.reset(PyObject_CallMethod(owner.get(), "held_outputs", "K",
                                       static_cast<unsigned long long>(first)));
        if (!held)
            PyErr_WriteUnraisable(owner.get());
    }
    return guard::nodes_of({result, given[0], given[1], held ? held.get() : result}, first,
                           MOST_NODES);
}

/* It is kept in one piece for the same reason as call() in guard.cpp. */
[[gnu::hot, gnu::flatten]] PyObject *call_keeping_settings(const State &state, PyObject *handle,
                                                           PyObject *unpack, PyObject *const *given)
{
    python::Object held = python::hold(handle); /* so that the state stays valid */
    uint64_t first = at::sequence_number::peek();
    PyObject *result = at::SavedTensorDefaultHooks::get_tls_state().stack.empty()
                           ? PyObject_Vectorcall(state.call, given, 2, nullptr)
                           : call_with_wrapped_hook(state, unpack, given);
    uint64_t count = at::sequence_number::peek() - first;

    /* What the forward pass itself has changed is meant for the backward pass. */
    if (!result || !count || has_changed(state))
        return result;

    guard::Nodes nodes = guard::nodes_of({result}, first, MOST_NODES);
    if (nodes.size() != count)
        nodes = all_nodes(state, handle, given, result, first);
    for (Node *node : nodes) {
        if (runs_python(*node))
            node->add_pre_hook(std::make_unique<PutBackSettings>(state, handle, *node));
    }
    return result;
}

} // namespace shim::watch
