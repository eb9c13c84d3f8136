/*
 * Autograd numbers the nodes that each thread makes. A step is a run of those numbers, and a call
 * in a backward pass belongs to the step of the node that is running. That is the step of the
 * forward pass that it recomputes, provided that no step begins inside a checkpoint. So one begins
 * only when its thread is seen to be outside any.
 */
#include "steps.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <mutex>

#include "ovd.h"

namespace shim::steps
{

using Clock = std::chrono::steady_clock;

/* How many starts of steps are remembered. */
constexpr size_t MAX_STARTS = 1 << 16;

/*
 * The least time between two observers (see observe). One slows PyTorch's ops, and with no daemon
 * every step is outdated, so there would always be one.
 */
constexpr std::chrono::milliseconds OBSERVER_INTERVAL(100);

struct Start {
    uint64_t thread, first_node, step;
};

/* What threads share. It is never destroyed, as they may outlive the exit handlers. */
struct Shared {
    std::mutex lock;
    std::deque<Start> starts;
    std::atomic<uint64_t> latest{1};    /* the newest step */
    std::atomic<uint64_t> last_used{0}; /* the latest step that a call has had */
    std::atomic<uint64_t> outdated{0};  /* the latest step that a call has found outdated */
    std::atomic<uint64_t> denied{0};    /* the latest step that has kept a denied kernel */
    std::atomic<bool> recomputes_inference{false};
};

static Shared &shared = *new Shared; // NOLINT(cert-err58-cpp)

[[maybe_unused]] static const int fork_handlers = pthread_atfork(
    [] { shared.lock.lock(); }, [] { shared.lock.unlock(); }, [] { shared.lock.unlock(); });

/* The state of this thread's forward passes. */
static thread_local struct {
    uint64_t step = 0;
    uint64_t next_node = 0;     /* autograd's next number, at the thread's last call */
    bool had_hooks = false;     /* has_hooks(), at that call */
    bool deterministic = false; /* the mode when its step began */
    at::CallbackHandle observer = 0;
    Clock::time_point next_observer;
} forward;

/* The outermost backward pass that a thread has made a call in. */
static thread_local struct {
    int task = -1;
    std::weak_ptr<std::atomic<bool>> has_ended;
    uint64_t step = 0; /* of the last such call */
} backward;

/* A checkpoint that is not reentrant runs under hooks for saved tensors. */
static bool has_hooks()
{
    return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

/*
 * A reentrant checkpoint is an autograd.Function, and so is a compiled graph. A Function turns off
 * forward-mode gradients. So does inference mode, which is taken to be outside any Function until
 * the job has shown otherwise.
 */
static bool may_be_in_function(const c10::AutogradState &state)
{
    return !state.get_fw_grad_mode() &&
           (!state.get_inference_mode() || shared.recomputes_inference);
}

static bool may_be_in_checkpoint()
{
    return has_hooks() || may_be_in_function(c10::AutogradState::get_tls_state());
}

static bool is_in_backward()
{
    return torch::autograd::get_current_graph_task_id() >= 0;
}

[[gnu::noinline]] static void add_start(Start start)
{
    if (shared.starts.size() == MAX_STARTS)
        shared.starts.pop_front();
    shared.starts.push_back(start);
}

static void begin(uint64_t first_node, uint64_t step, bool deterministic)
{
    Start start = {at::RecordFunction::currentThreadId(), forward.step ? first_node : 0, step};
    std::lock_guard guard(shared.lock);

    if (!shared.starts.empty() && shared.starts.back().thread == start.thread &&
        shared.starts.back().first_node == start.first_node)
        shared.starts.back() = start;
    else
        add_start(start);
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
 * Whether this thread's observer is installed. That has to be looked up, since autograd's threads
 * get copies of an observer, and PyTorch may restore an older list of them.
 */
static bool is_observing()
{
    const auto &callbacks = at::get_record_function_tls_().sorted_tls_callbacks_;

    return std::any_of(callbacks.begin(), callbacks.end(),
                       [](const auto &each) { return each.handle_ == forward.observer; });
}

/*
 * The observer, which PyTorch calls as each op or Function starts. It begins a new step once the
 * thread is outside any checkpoint, and removes itself. The compiler turns forward-mode gradients
 * on for some ops of its own, so only the start of a Function shows that the last one has ended.
 */
static std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction &starting)
{
    bool is_function = starting.seqNr() >= 0 && !starting.operator_name();

    if (may_be_in_checkpoint() || is_in_backward() || !is_observing() ||
        !(is_function || forward.had_hooks))
        return nullptr;
    at::removeCallback(forward.observer);
    if (!forward.deterministic || shared.denied >= forward.step)
        begin(is_function ? starting.seqNr() : at::sequence_number::peek(), ++shared.latest,
              forward.deterministic);
    return nullptr;
}

/*
 * A job may make all its calls inside checkpoints, where no step can begin. So an outdated step
 * installs an observer, which uses the job's other ops to see when it is outside.
 */
void after_call(bool is_outdated)
{
    if (is_outdated)
        shared.outdated = shared.latest.load();
    if (shared.outdated.load(std::memory_order_relaxed) < forward.step || is_in_backward() ||
        !may_be_in_checkpoint() || Clock::now() < forward.next_observer || is_observing())
        return;
    forward.next_observer = Clock::now() + OBSERVER_INTERVAL;
    forward.observer = at::addThreadLocalCallback(
        at::RecordFunctionCallback(observe).scopes({at::RecordScope::FUNCTION}));
}

void after_denial()
{
    shared.denied = shared.latest.load();
    after_call(true);
}

/* In deterministic mode a step never ends by itself, since a lease's arrival time varies by run. */
static CallStep of_forward_call(bool deterministic)
{
    const c10::AutogradState &state = c10::AutogradState::get_tls_state();
    bool is_hooked = has_hooks(), is_inference = state.get_inference_mode();
    bool is_outside = !is_hooked && !may_be_in_function(state);
    bool may_end = !deterministic || !forward.deterministic;
    uint64_t next_node = at::sequence_number::peek();

    /* Inference mode may hide a Function, whose node was made since the last call. */
    if (!forward.step)
        begin(0, deterministic ? shared.latest.load() : ++shared.latest, deterministic);
    else if (may_end && is_outside &&
             (deterministic || forward.step <= shared.last_used.load(std::memory_order_relaxed)))
        begin(is_inference && !forward.had_hooks ? forward.next_node : next_node, ++shared.latest,
              deterministic);
    forward.next_node = next_node;
    forward.had_hooks = is_hooked;
    if (is_outside)
        return {deterministic || is_inference ? forward.step : 0, 0};
    return {forward.step, OVD_CALL_WAIT_BRIEFLY};
}

/*
 * The step in which the node was made. 0 if its thread has made no call, so none can be recomputed.
 */
static uint64_t step_of(const torch::autograd::Node &node)
{
    std::lock_guard guard(shared.lock);

    for (auto start = shared.starts.rbegin(); start != shared.starts.rend(); ++start) {
        if (start->thread == node.thread_id() && start->first_node <= node.sequence_nr())
            return start->step;
    }
    return 0;
}

/*
 * Returns a flag that is set when the current backward pass ends. The pass holds the only strong
 * reference, so a weak one expires if the pass ends in an exception.
 */
static std::shared_ptr<std::atomic<bool>> watch_pass()
{
    auto has_ended = std::make_shared<std::atomic<bool>>(false);

    torch::autograd::Engine::get_default_engine().queue_callback(
        [has_ended] { *has_ended = true; });
    return has_ended;
}

static uint64_t step_in_backward()
{
    int task = torch::autograd::get_current_graph_task_id();
    auto node = torch::autograd::get_current_node();

    /* Compiled autograd runs a whole pass with no nodes, on the thread that asked for it. */
    if (!node)
        return forward.step;
    if (task != backward.task) {
        auto outer_has_ended = backward.has_ended.lock();

        /* A reentrant checkpoint runs a pass of its own, over the nodes that it has just made. */
        if (outer_has_ended && !*outer_has_ended &&
            node->thread_id() == at::RecordFunction::currentThreadId())
            return backward.step;
        backward.task = task;
        backward.has_ended = watch_pass();
    }
    return backward.step = step_of(*node);
}

[[gnu::noinline]] static CallStep of_backward_call(bool deterministic)
{
    uint64_t step = step_in_backward();

    if (c10::AutogradState::get_tls_state().get_inference_mode())
        shared.recomputes_inference = true;
    return {step || !deterministic ? step : shared.latest.load(),
            OVD_CALL_WAIT_BRIEFLY | OVD_CALL_RECOMPUTED};
}

CallStep of_call(bool deterministic)
{
    CallStep call_step =
        is_in_backward() ? of_backward_call(deterministic) : of_forward_call(deterministic);

    if (call_step.step > shared.last_used.load(std::memory_order_relaxed))
        shared.last_used = call_step.step;
    return call_step;
}

} // namespace shim::steps
