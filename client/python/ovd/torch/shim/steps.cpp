/*
 * Autograd numbers the nodes that each thread makes. A step is a run of those numbers, and a call
 * in a backward pass belongs to the step of the node that is running. That is the step of the
 * forward pass that it recomputes, provided that no step begins inside a checkpoint. So one begins
 * only at a call that is outside any, or where a backward pass shows that a graph ended.
 */
#include "steps.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>

#include <deque>
#include <mutex>

namespace shim::steps
{

/* A graph that is older than this many steps is taken to be of the latest. */
constexpr size_t MAX_STARTS = 1 << 16;

struct Start {
    uint64_t thread, first_node, step;
};

/* Of the nodes in a backward pass that one thread made. */
struct GraphEnd {
    uint64_t thread, end_node;
};

/* What threads share. It is never destroyed, as they may outlive the exit handlers. */
struct Shared {
    std::mutex lock;
    std::deque<Start> starts;
    GraphEnd last_graph = {};
    std::atomic<uint64_t> passes{0};    /* that have ended */
    std::atomic<uint64_t> latest{1};    /* step */
    std::atomic<uint64_t> last_used{0}; /* the latest step that a call has had */
};

static Shared &shared = *new Shared; // NOLINT(cert-err58-cpp)

[[maybe_unused]] static const int fork_handlers = pthread_atfork(
    [] { shared.lock.lock(); }, [] { shared.lock.unlock(); }, [] { shared.lock.unlock(); });

/* A thread's forward passes. */
static thread_local struct {
    uint64_t step = 0;
    uint64_t passes = 0;        /* as many had ended at its last call */
    uint64_t next_node = 0;     /* at its last call */
    bool had_hooks = false;     /* likewise */
    bool deterministic = false; /* when its step began */
} forward;

/* The outermost backward pass that a thread has made a call in. */
static thread_local struct {
    int task = -1;
    std::weak_ptr<std::atomic<bool>> has_ended;
    uint64_t step = 0; /* of the last such call */
} backward;

/* Checkpoints that are not reentrant set these. */
static bool has_hooks()
{
    return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

/*
 * A reentrant checkpoint is an autograd.Function, and so is a compiled graph. Only those turn off
 * forward-mode gradients, apart from inference mode.
 */
static bool may_be_in_checkpoint()
{
    const c10::AutogradState &state = c10::AutogradState::get_tls_state();

    return has_hooks() || (!state.get_fw_grad_mode() && !state.get_inference_mode());
}

static bool is_in_backward()
{
    return torch::autograd::get_current_graph_task_id() >= 0;
}

static void begin(uint64_t first_node, uint64_t step, bool deterministic)
{
    std::lock_guard guard(shared.lock);

    if (shared.starts.size() == MAX_STARTS)
        shared.starts.pop_front();
    shared.starts.push_back(
        {at::RecordFunction::currentThreadId(), forward.step ? first_node : 0, step});
    forward.step = step;
    forward.deterministic = deterministic;
}

void begin_next()
{
    if (!may_be_in_checkpoint() && !is_in_backward())
        begin(at::sequence_number::peek(), ++shared.latest,
              at::globalContext().deterministicAlgorithms());
}

/*
 * After a backward pass, the checkpoint of the thread's last call has ended. A Function's one node
 * is older than its calls. With hooks a checkpoint has later nodes too, and where those end is
 * known only if the pass was over that very graph: in a pipeline it may have been over an older
 * one.
 */
static void begin_after_pass(bool deterministic)
{
    uint64_t first_node = forward.next_node;

    if (forward.had_hooks) {
        std::lock_guard guard(shared.lock);

        if (shared.last_graph.thread != at::RecordFunction::currentThreadId() ||
            shared.last_graph.end_node < first_node)
            return;
        first_node = shared.last_graph.end_node;
    }
    begin(first_node, ++shared.latest, deterministic);
}

/* In deterministic mode a step never ends by itself, since when a lease comes is chance. */
static uint64_t of_forward_call(bool deterministic)
{
    bool is_outside = !may_be_in_checkpoint(), may_end = !deterministic || !forward.deterministic;
    uint64_t passes = shared.passes.load(std::memory_order_acquire), before = forward.step;
    uint64_t next_node = at::sequence_number::peek();

    if (!forward.step)
        begin(0, deterministic ? shared.latest.load() : ++shared.latest, deterministic);
    else if (may_end && passes != forward.passes)
        begin_after_pass(deterministic);
    if (may_end && is_outside && forward.step == before &&
        (deterministic || forward.step <= shared.last_used.load(std::memory_order_relaxed)))
        begin(next_node, ++shared.latest, deterministic);
    forward.passes = passes;
    forward.next_node = next_node;
    forward.had_hooks = has_hooks();
    return is_outside && !deterministic ? 0 : forward.step;
}

static uint64_t step_of(const torch::autograd::Node &node)
{
    std::lock_guard guard(shared.lock);

    for (auto start = shared.starts.rbegin(); start != shared.starts.rend(); ++start) {
        if (start->thread == node.thread_id() && start->first_node <= node.sequence_nr())
            return start->step;
    }
    return shared.latest;
}

static void note_end(GraphEnd graph)
{
    std::lock_guard guard(shared.lock);

    shared.last_graph = graph;
    shared.passes++;
}

/* The callback has the modes of whoever began the pass, which may itself be inside a checkpoint. */
static std::shared_ptr<std::atomic<bool>> watch_pass(const torch::autograd::Node &running)
{
    auto has_ended = std::make_shared<std::atomic<bool>>(false);
    GraphEnd graph = {running.thread_id(), running.sequence_nr() + 1};

    /* These leave out the root. A leaf's node has the highest number, which wraps to 0. */
    for (const auto &node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
        if (node->thread_id() == graph.thread)
            graph.end_node = std::max(graph.end_node, node->sequence_nr() + 1);
    }
    torch::autograd::Engine::get_default_engine().queue_callback([has_ended, graph] {
        *has_ended = true;
        if (!may_be_in_checkpoint())
            note_end(graph);
    });
    return has_ended;
}

static uint64_t of_backward_call()
{
    int task = torch::autograd::get_current_graph_task_id();
    uint64_t thread = at::RecordFunction::currentThreadId();
    auto node = torch::autograd::get_current_node();

    /* Compiled autograd runs a whole pass with no nodes, on the thread that asked for it. */
    if (!node) {
        note_end({thread, at::sequence_number::peek()});
        return forward.step ? forward.step : shared.latest.load();
    }
    if (task != backward.task) {
        auto outer_has_ended = backward.has_ended.lock();

        /* A reentrant checkpoint runs a pass of its own, over the nodes that it has just made. */
        if (outer_has_ended && !*outer_has_ended && node->thread_id() == thread)
            return backward.step;
        backward.task = task;
        backward.has_ended = watch_pass(*node);
    }
    return backward.step = step_of(*node);
}

uint64_t of_call(bool deterministic)
{
    uint64_t step = is_in_backward() ? of_backward_call() : of_forward_call(deterministic);

    if (step > shared.last_used.load(std::memory_order_relaxed))
        shared.last_used = step;
    return step;
}

} // namespace shim::steps
