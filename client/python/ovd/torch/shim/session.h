/* What the whole process shares: its client, the counts of calls, and the hooks. */
#pragma once

#include <ovd.h>
#include <torch/library.h>

#include <atomic>
#include <string>
#include <utility>

namespace shim
{

/* An op's calls, counted by how they ended. It has no lock, which a fork could leave held. */
class Tally
{
  public:
    explicit Tally(const char *name) noexcept;

    void count(int64_t route, const char *served_by, const char *reason, const char *detail = "");

    /*
     * A line for each outcome of each op: op, route, kernel, reason, count and the latest detail,
     * with tabs between.
     */
    static std::string describe_all();
    static void reset_all();

    const char *const op;

  private:
    static constexpr size_t MAX_OUTCOMES = 256;

    struct Outcome {
        std::atomic<bool> ready;
        std::atomic<uint64_t> calls;
        int64_t route;
        char served_by[sizeof(ovd_call_result::served_by)], reason[sizeof(ovd_call_result::reason)];
        std::atomic_flag is_detail_in_use;
        char detail[sizeof(ovd_call_result::detail)];

        /* While another thread has the detail, these leave it alone rather than wait. */
        void set_detail(const char *text);
        std::string copy_detail();
    };

    static inline Tally *first_ = nullptr;
    Tally *next_;
    std::atomic<size_t> used_{0};
    Outcome outcomes_[MAX_OUTCOMES] = {};
};

/*
 * Define one at file scope, and run_all will call its function. So each op's file registers itself.
 */
template <typename... Args> struct Installer {
    explicit Installer(void (*function)(torch::Library &, Args...)) noexcept
        : install(function), next(std::exchange(first, this))
    {
    }

    static void run_all(torch::Library &library, Args... args)
    {
        for (const Installer *each = first; each; each = each->next)
            each->install(library, args...);
    }

    static inline Installer *first = nullptr;
    void (*install)(torch::Library &, Args...);
    Installer *next;
};

/* Puts kernels in the place of aten's, at enable(). */
using Hook = Installer<>;

/*
 * Registers the kernels of the ops in torch.ops.ovd for one kind of device, at the first connect.
 */
using Kernels = Installer<at::DeviceType>;

/* The same, for their gradients. */
using AutogradKernels = Installer<c10::DispatchKey>;

ovd_client *session_client();

/* Changes at each connect() and in a forked child. Guards' leases from before are then void. */
uint64_t session_epoch();

/* The state of a warm() that is running its work. */
struct Warming {
    std::atomic<int64_t> left_us{0}; /* how long calls may still wait for verdicts */
    std::atomic<bool> missed{false}; /* a call got no override for lack of a verdict */
};

Warming &session_warming();

/*
 * A library for registering kernels in the namespace `name`. They last until the caller deletes it.
 */
torch::Library *session_new_library(const char *name);

/* Each counts a call, and warns of each kind of trouble once. */
void session_record(Tally &tally, const ovd_call_result &result, bool deterministic);
void session_record_error(Tally &tally, const char *why);

void session_report_faults();

} // namespace shim
