/* The functions named ovd_torch_ are for _native.py, and none may run beside another. */
#include "session.h"

#include <cstring>
#include <exception>

namespace shim
{

constexpr int REPORT_TIMEOUT_MS = 1000;

static ovd_client *client;
static std::atomic<bool> warned;
static std::terminate_handler next_terminate_handler;

ovd_client *session_client()
{
    return client;
}

static void warn_once(const char *why)
{
    if (warned.exchange(true))
        return;
    TORCH_WARN("ovd serves no new shape for now: ", why);
}

void session_record(Tally &tally, const ovd_call_result &result)
{
    tally.count(result.route, result.served_by, result.reason);
    if (*result.reason && !std::strcmp(result.reason, "no_daemon"))
        warn_once(result.detail);
}

void session_record_error(Tally &tally)
{
    tally.count(OVD_DECLINED, "", "error");
    warn_once(ovd_last_error());
    session_report_faults();
}

void session_report_faults()
{
    ovd_report_faults(client, REPORT_TIMEOUT_MS, nullptr);
}

/* PyTorch often meets a fault in a destructor or on a thread of its own, and Python never hears. */
static void report_and_terminate()
{
    session_report_faults();
    next_terminate_handler();
}

/* None is destroyed at exit, when other threads may still be in its kernels. */
static torch::Library *new_library(const char *name)
{
    return new torch::Library(torch::Library::IMPL, name, std::nullopt, __FILE__, __LINE__);
}

static void start()
{
    static torch::Library *ovd = new_library("ovd");

    next_terminate_handler = std::set_terminate(report_and_terminate);
    Kernels::run_all(*ovd, at::kCPU);
#ifdef OVD_TORCH_CUDA
    Kernels::run_all(*ovd, at::kCUDA);
#endif
}

/* Replacing aten's kernels is what the user asked for. */
struct Silence : c10::WarningHandler {
    void process(const c10::Warning &) override
    {
    }
};

} // namespace shim

extern "C" {

/* NULL if the path cannot be a socket's. The client before it is closed. */
OVD_API ovd_client *ovd_torch_connect(const char *path)
{
    ovd_client *fresh;

    if (ovd_open(path, &fresh))
        return nullptr;
    if (ovd_client *old = std::exchange(shim::client, fresh))
        ovd_close(old);
    else
        shim::start();
    shim::warned = false;
    return fresh;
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
    aten = shim::new_library("aten");
    shim::Hook::run_all(*aten);
}

/* Valid until this thread calls it again. */
OVD_API const char *ovd_torch_tallies(void)
{
    static thread_local std::string text;

    text = shim::Tally::describe_all();
    return text.c_str();
}

OVD_API void ovd_torch_reset_tallies(void)
{
    shim::Tally::reset_all();
}

OVD_API void ovd_torch_report_faults(void)
{
    shim::session_report_faults();
}
}
