/* The job's side of _guard/workers/memory_gate.py: evicts workers whose GPU memory the job may
 * need. */
#include <c10/util/Registry.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

/*
 * PyTorch's caching allocator runs these callbacks whenever its cache cannot serve a request. They
 * are declared in c10/cuda/CUDACachingAllocator.h, which cannot be included without CUDA's headers.
 * The function is weak because a PyTorch without CUDA lacks it.
 */
namespace c10
{

class FreeMemoryCallback
{
  public:
    virtual ~FreeMemoryCallback() = default;
    virtual bool Execute() = 0;
};

[[gnu::weak]] C10_EXPORT Registry<std::string, std::unique_ptr<FreeMemoryCallback>> *
FreeCudaMemoryCallbacksRegistry();

} // namespace c10

namespace shim::memory_gate
{

/* steady_clock is CLOCK_MONOTONIC, as is Python's time.monotonic(). */
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds MAX_EVICTION{10};

struct MemoryGate {
    std::atomic<int64_t> last_miss_ns, waiters;
    struct Slot {
        std::atomic<int64_t> pid, needs_wait;
    } slots[2];
};

static std::atomic<MemoryGate *> gate;
static int gate_fd;

/* A slot may outlive its worker, whose pid may then be reused. A lock cannot. */
static bool is_locked(const MemoryGate::Slot &slot)
{
    struct flock lock = {};

    lock.l_type = F_WRLCK;
    lock.l_start = reinterpret_cast<const char *>(&slot) - reinterpret_cast<char *>(gate.load());
    lock.l_len = 1;
    return !fcntl(gate_fd, F_GETLK, &lock) && lock.l_type != F_UNLCK;
}

/* The driver has a killed worker's memory back only by the time that the worker is reaped. */
static void evict(MemoryGate::Slot &slot)
{
    int64_t pid = slot.pid;

    if (pid <= 0)
        return;
    if (is_locked(slot))
        kill(static_cast<pid_t>(pid), SIGKILL);
    auto deadline = Clock::now() + MAX_EVICTION;
    while (slot.pid == pid && !kill(static_cast<pid_t>(pid), 0) && Clock::now() < deadline)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    slot.pid.compare_exchange_strong(pid, 0);
}

static void note_miss(MemoryGate &page)
{
    page.last_miss_ns = std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

struct EvictOnMiss : c10::FreeMemoryCallback {
    bool Execute() override
    {
        if (MemoryGate *page = gate) {
            note_miss(*page);
            for (auto &slot : page->slots)
                evict(slot);
            /* The allocation is still to come, however long that took. */
            note_miss(*page);
        }
        return false; /* nothing was added to PyTorch's cache */
    }
};

/* The registry has no lock for its readers, so it is changed as early as can be. */
static const bool has_hook = [] {
    pthread_atfork(nullptr, nullptr, [] { gate = nullptr; });
    if (!c10::FreeCudaMemoryCallbacksRegistry)
        return false;
    c10::FreeCudaMemoryCallbacksRegistry()->Register(
        "ovd_memory_gate", [] { return std::make_unique<EvictOnMiss>(); });
    return true;
}();

/* Returns whether the allocator's hook is installed. The caller keeps `fd` open. */
extern "C" C10_EXPORT int ovd_torch_watch_memory_gate(int fd)
{
    void *page = mmap(nullptr, sizeof(MemoryGate), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    if (page == MAP_FAILED)
        return false;
    note_miss(*static_cast<MemoryGate *>(page));
    gate_fd = fd;
    gate = static_cast<MemoryGate *>(page);
    return has_hook;
}

/* Evicts the workers that counted on the job's waiting. */
extern "C" C10_EXPORT void ovd_torch_end_memory_wait()
{
    if (MemoryGate *page = gate)
        for (auto &slot : page->slots)
            if (slot.pid && slot.needs_wait)
                evict(slot);
}

} // namespace shim::memory_gate
