#include "guard_backward.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include "guard_key.h"
#include "guard_visit.h"
#include "session.h"
#include "streams.h"

namespace shim::guard
{

using torch::autograd::Node;
using torch::autograd::variable_list;

/* Of the autograd nodes that one call makes, no more than this many are watched. */
constexpr size_t MAX_NODES = 16;
constexpr int MAX_RESULT_DEPTH = 8;

struct LeaveNode : UncompiledHook<torch::autograd::FunctionPostHook> {
    static void close()
    {
        if (auto visit = node_visit.lock())
            visit->close();
    }

    variable_list operator()(const variable_list &results, const variable_list &) override
    {
        close();
        return results;
    }
};

/* A node that raises runs no hook after it. So the pass owns the visit, and ends it at the latest.
 */
struct EnterNode : UncompiledHook<torch::autograd::FunctionPreHook> {
    EnterNode(ovd_guard_lease *held, bool is_first) : lease(held), may_compile(is_first)
    {
    }

    variable_list operator()(const variable_list &gradients) override
    {
        if (lease.get() && torch::autograd::get_current_graph_task_id() >= 0) {
            LeaveNode::close();

            auto visit = std::make_shared<NodeVisit>(lease.get(), may_compile);
            node_visit = visit;
            torch::autograd::Engine::get_default_engine().queue_callback([visit] {});
        }
        return gradients;
    }

    HeldLease lease;
    bool may_compile;
};

struct MakeContiguous : UncompiledHook<torch::autograd::FunctionPreHook> {
    variable_list operator()(const variable_list &gradients) override
    {
        variable_list copies = gradients;

        for (at::Tensor &gradient : copies) {
            if (gradient.defined())
                gradient = gradient.contiguous();
        }
        return copies;
    }
};

void follow(ovd_guard_lease *lease, c10::Device device)
{
    if (!device.is_cuda())
        return;
    try {
        void *stream = streams::current(device);
        c10::OptionalDeviceGuard on_device(stream ? std::optional(device) : std::nullopt);

        ovd_guard_follow(session_client(), lease, stream);
    } catch (const c10::Error &) {
        /* The context has faulted. The job's next use of it raises that. */
    }
}

struct FollowNode : UncompiledHook<torch::autograd::FunctionPostHook> {
    FollowNode(ovd_guard_lease *held, c10::Device where) : lease(held), device(where)
    {
    }

    variable_list operator()(const variable_list &results, const variable_list &) override
    {
        if (lease.get())
            follow(lease.get(), device);
        return results;
    }

    HeldLease lease;
    c10::Device device;
};

/* Adds `node`, if its number is among those that the call used. */
static void add_node(Nodes &nodes, Node *node, uint64_t first, size_t most)
{
    if (node && nodes.size() < most && node->sequence_nr() >= first &&
        node->sequence_nr() < at::sequence_number::peek() &&
        std::find(nodes.begin(), nodes.end(), node) == nodes.end())
        nodes.push_back(node);
}

/* Adds the nodes of the tensors in a result's tuples, lists and dicts, down to that depth. */
/* NOLINTNEXTLINE(misc-no-recursion): `depth` ends it. */
static void add_results(Nodes &nodes, PyObject *result, uint64_t first, size_t most, int depth)
{
    if (c10::TensorImpl *tensor = tensor_of(result)) {
        if (auto *meta = static_cast<torch::autograd::AutogradMeta *>(tensor->autograd_meta()))
            add_node(nodes, meta->grad_fn_.get(), first, most);
        return;
    }

    unsigned long flags = depth ? PyType_GetFlags(python::type_of(result)) : 0;
    PyObject *key, *item;

    for (size_t i = 0; flags & python::IS_TUPLE && i < python::tuple_size(result); i++)
        add_results(nodes, python::tuple_item(result, i), first, most, depth - 1);
    for (ssize_t i = 0; flags & python::IS_LIST && i < PyList_Size(result); i++)
        add_results(nodes, PyList_GetItem(result, i), first, most, depth - 1);
    for (ssize_t at = 0; flags & python::IS_DICT && PyDict_Next(result, &at, &key, &item);)
        add_results(nodes, item, first, most, depth - 1);
}

Nodes nodes_of(std::initializer_list<PyObject *> results, uint64_t first, size_t most)
{
    Nodes nodes;
    uint64_t count = at::sequence_number::peek() - first;

    for (PyObject *result : results)
        add_results(nodes, result, first, most, MAX_RESULT_DEPTH);
    /* Most kernels are one node, and what lies behind that is not in the processor's caches. */
    for (size_t i = 0; i < nodes.size() && nodes.size() < count; i++) {
        for (const auto &edge : nodes[i]->next_edges())
            add_node(nodes, edge.function.get(), first, most);
    }
    return nodes;
}

[[gnu::noinline]] void hook_backward(ovd_guard_lease *lease, c10::Device device, PyObject *result,
                                     uint64_t first_node, bool need_contiguous, bool may_compile)
{
    Nodes nodes = nodes_of({result}, first_node, MAX_NODES);
    auto by_number = [](Node *a, Node *b) { return a->sequence_nr() < b->sequence_nr(); };

    for (Node *node : nodes) {
        if (need_contiguous)
            node->add_pre_hook(std::make_unique<MakeContiguous>());
        if (device.is_cpu()) {
            node->add_pre_hook(std::make_unique<EnterNode>(lease, may_compile));
            node->add_post_hook(std::make_unique<LeaveNode>());
        }
    }
    /* On a GPU it is enough to follow the node that runs last, which is the one made first. */
    if (device.is_cuda() && !nodes.empty())
        (*std::min_element(nodes.begin(), nodes.end(), by_number))
            ->add_post_hook(std::make_unique<FollowNode>(lease, device));
}

} // namespace shim::guard
