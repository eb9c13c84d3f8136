#include "audit.h"

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <list>
#include <mutex>
#include <set>

#include "audit_sample.h"
#include "audit_schedule.h"
#include "session.h"
#include "streams.h"

namespace shim::audit
{

using Clock = std::chrono::steady_clock;

/* While results are outstanding, calls are offered at least this often, to collect them. */
constexpr uint32_t COLLECTING_SKIP = 32;
constexpr size_t MAX_OUTSTANDING = 64;

/* An audit has two parts, one on each side of the kernel. The kernel's time is not its cost. */
struct Audit {
    const char *op;
    std::string class_id;
    at::Device device;
    std::optional<Sample> sample;
    at::Tensor is_wrong{}; /* on the host */
    double host_s = 0;
    std::vector<c10::Event> marks{}; /* on a GPU, the start and the end of each part */
};

void Discard::operator()(Audit *audit) const noexcept
{
    delete audit;
}

struct Audits {
    std::mutex lock;
    std::list<Handle> outstanding;
    std::set<std::string> loaded; /* the classes that have had an audit on a GPU */
};

/* It is never destroyed. A forked child makes another, and leaves its parent's events alone. */
static Audits *audits = [] {
    pthread_atfork(nullptr, nullptr, [] { audits = new Audits; });
    return new Audits;
}();

/* NULL once it has been called. */
static std::atomic<void (*)(const char *message)> next_warning;

void warn_of_mismatch(const char *op)
{
    if (auto warn = next_warning.exchange(nullptr))
        warn(c10::str("ovd has found wrong results from a leased kernel of ", op,
                      ", and is slow while it checks each of its calls (see `ovctl fault list`)")
                 .c_str());
}

static void mark(Audit &audit)
{
    if (!audit.device.is_cuda())
        return;

    c10::impl::VirtualGuardImpl streams(at::kCUDA);
    /* This flag is the one that enables timing. */
    audit.marks.emplace_back(at::kCUDA, c10::EventFlag::BACKEND_DEFAULT)
        .record(streams.getStream(audit.device));
}

/*
 * Runs and times one part of an audit, out of sight of autograd, autocast and the job's dispatch
 * modes. False if it failed, as for lack of memory.
 */
template <typename Work> static bool run_part(Audit &audit, Work work) noexcept
{
    Clock::time_point start = Clock::now();

    try {
        c10::InferenceMode inference;
        c10::impl::ForceDispatchKeyGuard plain(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                               c10::default_excluded_set);
        streams::RelaxedCapture relaxed(audit.device);

        mark(audit);
        work();
        mark(audit);
    } catch (const std::exception &) {
        return false;
    }
    audit.host_s += std::chrono::duration<double>(Clock::now() - start).count();
    return true;
}

static void expect(std::string_view op, Sample &sample)
{
    static constexpr std::pair<std::string_view, void (*)(Sample &)> OPS[] = {
        {"rms_norm", expect_rms_norm},
        {"rms_norm_backward", expect_rms_norm_backward},
        {"grouped_gemm", expect_grouped_gemm},
        {"prenorm_gemm", expect_prenorm_gemm},
    };

    for (auto [name, function] : OPS) {
        if (name == op)
            function(sample);
    }
}

static void conclude(const Audit &audit)
{
    double seconds = audit.host_s;

    for (size_t i = 0; i < audit.marks.size(); i += 2)
        seconds += audit.marks[i].elapsedTime(audit.marks[i + 1]) / 1000;
    audit_schedule::record(audit.class_id.c_str(), seconds);
    if (!*audit.is_wrong.const_data_ptr<bool>())
        return;
    ovd_report_mismatch(session_client(), audit.class_id.c_str());
    warn_of_mismatch(audit.op);
}

/* Returns how many audits are still outstanding. */
static size_t conclude_finished()
{
    std::list<Handle> finished;
    std::unique_lock guard(audits->lock);

    if (audits->outstanding.empty())
        return 0;

    streams::RelaxedCapture relaxed(audits->outstanding.front()->device);
    for (auto each = audits->outstanding.begin(); each != audits->outstanding.end();) {
        auto current = each++;

        if ((*current)->marks.back().query())
            finished.splice(finished.end(), audits->outstanding, current);
    }

    size_t left = audits->outstanding.size();
    /* A warning takes the GIL, and a thread that has it may be waiting for the lock. */
    guard.unlock();
    for (; !finished.empty(); finished.pop_front())
        conclude(*finished.front());
    return left;
}

void collect() noexcept
{
    try {
        conclude_finished();
    } catch (const std::exception &) { // NOLINT(bugprone-empty-catch): the job will meet the error
    }
}

/* A class's first audit may load aten's kernels, and loading waits for every stream. */
static bool may_begin(const char *class_id, at::Device device)
{
    if (!device.is_cuda())
        return true;

    std::lock_guard guard(audits->lock);
    if (!audits->loaded.contains(class_id) && !streams::are_others_idle(device, false))
        return false;
    audits->loaded.insert(class_id);
    return true;
}

uint32_t offer(const char *op, const char *class_id, uint32_t calls, at::Device device,
               at::ArrayRef<ovd_view> views, at::ArrayRef<ovd_scalar> scalars,
               Handle &audit) noexcept
try {
    size_t outstanding = conclude_finished();
    audit_schedule::Pick pick = audit_schedule::offer(class_id, calls);

    if (pick.is_due && outstanding < MAX_OUTSTANDING && may_begin(class_id, device)) {
        audit.reset(new Audit{op, class_id, device, Sample(device, views, scalars)});
        if (!run_part(*audit, [&] { expect(op, *audit->sample); }) || audit->sample->is_empty())
            audit.reset();
    } else if (pick.is_due) {
        audit_schedule::cancel(class_id);
    }
    return outstanding || (audit && device.is_cuda()) ? std::min(pick.skip, COLLECTING_SKIP)
                                                      : pick.skip;
} catch (const std::exception &) {
    return COLLECTING_SKIP;
}

void finish(Handle audit) noexcept
try {
    bool is_on_gpu = audit->device.is_cuda();
    bool has_run = run_part(*audit, [&] {
        audit->is_wrong = at::empty({}, at::TensorOptions(at::kBool).pinned_memory(is_on_gpu));
        audit->is_wrong.copy_(audit->sample->any_wrong(), true);
        audit->sample.reset();
    });

    if (has_run && is_on_gpu) {
        std::lock_guard guard(audits->lock);

        audits->outstanding.push_back(std::move(audit));
    } else if (has_run) {
        conclude(*audit);
    }
} catch (const std::exception &) {
    /* An audit that fails is skipped. */
}

void reset(void (*warn)(const char *message))
{
    std::lock_guard guard(audits->lock);

    next_warning = warn;
    audits->outstanding.clear();
    audit_schedule::reset();
}

} // namespace shim::audit

/*
 * For the audits of guards. Between a call with true and one with false, this thread's queries of
 * events cannot invalidate another thread's capture.
 */
extern "C" OVD_API void ovd_torch_relax_capture(bool is_relaxed)
{
    static thread_local std::optional<shim::streams::RelaxedCapture> relaxed;

    if (is_relaxed)
        relaxed.emplace(at::kCUDA);
    else
        relaxed.reset();
}
