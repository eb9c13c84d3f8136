/* What the whole process shares: its client, the counts of calls, and the hooks. */
#pragma once

#include <ovd.h>
#include <torch/library.h>

#include <atomic>
#include <string>

namespace shim
{

/* An op's calls, counted by how they ended. It has no lock, which a fork could leave held. */
class Tally
{
  public:
    explicit Tally(const char *name) noexcept;

    void count(int64_t route, const char *served_by, const char *reason);

    /* A line for each outcome of each op, with tabs between its five fields. */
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
    };

    static inline Tally *first_ = nullptr;
    Tally *next_;
    std::atomic<size_t> used_{0};
    Outcome outcomes_[MAX_OUTCOMES] = {};
};

/* Define one at file scope, and enable() has it put its kernels in aten's place. */
struct Hook {
    using Install = void (*)(torch::Library &aten);

    explicit Hook(Install function) noexcept;

    static inline Hook *first = nullptr;
    Install install;
    Hook *next;
};

/* Define one at file scope, to give the ops that Python defines their kernels on each device. */
struct Kernels {
    explicit Kernels(void (*install)(torch::Library &ovd, at::DeviceType device));

    torch::Library ovd;
};

ovd_client *session_client();

/* Each counts a call, and the first to find ovd out of reach warns. */
void session_record(Tally &tally, const ovd_call_result &result);
void session_record_error(Tally &tally);

void session_report_faults();

} // namespace shim
