/* The process's client, and the ovd_torch_ functions that _native.py calls, one at a time. */
#include "session.h"

#include <pthread.h>

#include <cstring>
#include <exception>

#include "audit.h"
#include "steps.h"

namespace shim
{

constexpr int REPORT_TIMEOUT_MS = 1000;

static ovd_client *client;
static uint64_t epoch;
static void (*warn)(const char *message);
static std::atomic<bool> warned_of_no_daemon, warned_of_fault_report, warned_of_error,
    warned_of_change, warned_of_no_verdict, warned_of_host_backend;
static Warming warming;
static std::terminate_handler next_terminate_handler;

ovd_client *session_client()
{
    return client;
}

uint64_t session_epoch()
{
    return epoch;
}

Warming &session_warming()
{
    return warming;
}

static void warn_once(std::atomic<bool> &warned, const char *what, const char *why)
{
    if (!warned.load(std::memory_order_relaxed) && !warned.exchange(true))
        warn(c10::str(what, why).c_str());
}

static void warn_of_no_daemon(const char *why)
{
    warn_once(warned_of_no_daemon, "ovd serves no new shape for now: ", why);
}

/*
 * Whether the call got no override because a verdict is missing, rather than because of a verdict.
 */
static bool lacks_verdict(const ovd_call_result &result)
{
    std::string_view reason = result.reason;

    return (result.route == OVD_DECLINED || result.route == OVD_REFERENCE) &&
           (result.flags & OVD_RESULT_NO_VERDICT || reason == "pending" || reason == "no_daemon" ||
            reason == "trouble");
}

void session_record(Tally &tally, const ovd_call_result &result, bool deterministic)
{
    tally.count(result.route, result.served_by, result.reason, result.detail);
    if (*result.reason && lacks_verdict(result)) {
        warming.missed.store(true, std::memory_order_relaxed);
        if (!std::strcmp(result.reason, "no_daemon"))
            warn_of_no_daemon(result.detail);
        else if (deterministic)
            warn_once(warned_of_no_verdict,
                      "ovd leaves a shape to PyTorch that another run or rank may serve: ",
                      result.detail);
    }
    if (*result.reason && !warned_of_host_backend && !std::strcmp(result.reason, "device") &&
        ovd_backend(client) && !std::strcmp(ovd_backend(client), "host"))
        warn_once(warned_of_host_backend, "ovd SERVES NOTHING ON THE GPU: ",
                  "its daemon has only the host back end, and `ovctl status` says why");
    if (result.flags & OVD_RESULT_CHANGED)
        warn_once(warned_of_change,
                  "ovd has had to change a kernel that was in use, so a recomputation or a "
                  "deterministic run may not give the same bits: ",
                  result.detail);
    if (result.route == OVD_ISOLATED && std::strstr(result.detail, ": mismatch"))
        audit::warn_of_mismatch(tally.op);
    else if (result.route == OVD_ISOLATED && std::strstr(result.detail, "fault report"))
        warn_once(warned_of_fault_report,
                  std::strstr(result.detail, ": hang")
                      ? "ovd is slow until a kernel that may have hung a job has run cleanly for a "
                        "while (see `ovctl fault list`): "
                      : "ovd is slow until an operator sees to `ovctl fault list`: ",
                  result.detail);
}

void session_record_error(Tally &tally, const char *why)
{
    tally.count(OVD_DECLINED, "", "error", why);
    warn_once(warned_of_error, "ovd left a call to PyTorch: ", why);
}

void session_report_faults()
{
    ovd_report_faults(client, REPORT_TIMEOUT_MS, nullptr);
}

/* PyTorch often meets a fault in a destructor or on its own thread, and ends in std::terminate. */
static void report_and_terminate()
{
    session_report_faults();
    next_terminate_handler();
}

/* Libraries are never destroyed at exit, when other threads may still be in their kernels. */
torch::Library *session_new_library(const char *name)
{
    return new torch::Library(torch::Library::IMPL, name, std::nullopt, __FILE__, __LINE__);
}

static void start()
{
    static torch::Library *ovd = session_new_library("ovd");

    pthread_atfork(nullptr, nullptr, [] { epoch++; });
    next_terminate_handler = std::set_terminate(report_and_terminate);
    for (c10::DispatchKey key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA,
                                 c10::DispatchKey::AutogradMeta})
        AutogradKernels::run_all(*ovd, key);
    Kernels::run_all(*ovd, at::kCPU);
#ifdef OVD_TORCH_CUDA
    Kernels::run_all(*ovd, at::kCUDA);
#endif
}

/* Drops PyTorch's warning that a kernel is being replaced, which is what the user asked for. */
struct Silence : c10::WarningHandler {
    void process(const c10::Warning &) override
    {
    }
};

} // namespace shim

extern "C" {

/* The caller owns the client, and may close the previous one once this has returned. */
OVD_API void ovd_torch_use_client(ovd_client *client, void (*warn)(const char *message))
{
    shim::audit::reset(warn);
    shim::warn = warn;
    shim::epoch++;
    shim::warned_of_no_daemon = shim::warned_of_fault_report = shim::warned_of_error = false;
    shim::warned_of_change = shim::warned_of_no_verdict = shim::warned_of_host_backend = false;
    if (!std::exchange(shim::client, client))
        shim::start();
}

/* For when the user knows already. */
OVD_API void ovd_torch_never_warn_of_no_daemon(void)
{
    shim::warned_of_no_daemon = true;
}

OVD_API void ovd_torch_set_hooks(bool enabled)
{
    static torch::Library *aten;
    shim::Silence silence;
    c10::WarningUtils::WarningHandlerGuard guard(&silence);

    if (!enabled)
        delete std::exchange(aten, nullptr);
    if (!enabled || aten)
        return;
    aten = shim::session_new_library("aten");
    shim::Hook::run_all(*aten);
}

/* Until warming ends, calls wait for their verdicts, for at most `timeout_us` in all. */
OVD_API void ovd_torch_begin_warming(int64_t timeout_us)
{
    shim::steps::begin_next();
    shim::warming.missed = false;
    shim::warming.left_us = timeout_us;
}

/* Gives the time that is left, and whether each call meanwhile had its verdict. */
OVD_API int64_t ovd_torch_end_warming(bool *complete)
{
    shim::steps::begin_next();
    *complete = !shim::warming.missed;
    return shim::warming.left_us.exchange(0);
}

/* For a guard's call. It counts a wait against the warming's time, and gives what is left. */
OVD_API int64_t ovd_torch_spend_warming(int64_t waited_us)
{
    return waited_us ? shim::warming.left_us -= waited_us : shim::warming.left_us.load();
}

/* For a guard's call that has no verdict. `why` is NULL unless the daemon is missing. */
OVD_API void ovd_torch_note_no_verdict(const char *why)
{
    shim::warming.missed = true;
    if (why)
        shim::warn_of_no_daemon(why);
}

/* Valid until this thread calls it again. */
OVD_API const char *ovd_torch_tallies(void)
{
    static thread_local std::string text;

    shim::audit::collect();
    text = shim::Tally::describe_all();
    return text.c_str();
}

OVD_API void ovd_torch_reset_tallies(void)
{
    shim::Tally::reset_all();
}

OVD_API void ovd_torch_report_faults(void)
{
    shim::audit::collect();
    shim::session_report_faults();
}
}
