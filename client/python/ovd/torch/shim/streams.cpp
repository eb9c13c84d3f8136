#include "streams.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#ifdef OVD_TORCH_CUDA
/* PyTorch's C interface, which needs none of CUDA's headers. */
extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device, void **stream);
#endif

namespace shim::streams
{

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/* PyTorch has a pool of streams for each priority, from 0 down to this. */
constexpr int HIGHEST_PRIORITY = -3;

/*
 * A job that overlaps its communication is seldom idle on all streams at a call. So a call may wait
 * up to MAX_DRAIN for its own stream to drain, which costs the GPU nothing, and GRACE more for the
 * others. After a wait that fails, there is none for a backoff that doubles.
 */
constexpr auto MAX_DRAIN = 200ms, GRACE = 10ms;
constexpr Clock::duration FIRST_BACKOFF = 1s, MAX_BACKOFF = 64s;

template <typename... Args> static auto driver(const char *name)
{
    return reinterpret_cast<int (*)(Args...)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

void *current([[maybe_unused]] c10::Device device)
{
    void *stream = nullptr;

#ifdef OVD_TORCH_CUDA
    if (device.is_cuda())
        TORCH_CHECK(!aoti_torch_get_current_cuda_stream(device.index(), &stream));
#endif
    return stream;
}

/*
 * An error counts as capturing. The query fails for the default stream while a stream that it would
 * wait for is being captured.
 */
static bool is_capturing(void *stream)
{
    static const auto get_status = driver<void *, int *>("cuStreamIsCapturing");
    int status = 0;

    return get_status(stream, &status) || status;
}

bool is_captured(c10::Device device)
{
    void *stream = current(device);

    /* The default stream cannot be captured, and asking about it needs a current context. */
    return stream && is_capturing(stream);
}

/* Asking about a stream that is being captured would spoil the capture. */
static bool is_busy(void *stream)
{
    constexpr int NOT_READY = 600;
    static const auto query = driver<void *>("cuStreamQuery");

    return !is_capturing(stream) && query(stream) == NOT_READY;
}

RelaxedCapture::RelaxedCapture(c10::Device device) : is_on_gpu_(device.is_cuda())
{
    exchange();
}

RelaxedCapture::~RelaxedCapture()
{
    exchange();
}

void RelaxedCapture::exchange()
{
    if (!is_on_gpu_)
        return;

    static const auto exchange_mode = driver<int *>("cuThreadExchangeStreamCaptureMode");
    exchange_mode(&mode_);
}

/*
 * Lists PyTorch's streams, to be queried one by one, since querying the whole context would
 * invalidate any capture. A pool hands out its streams in turn, so this takes them until one
 * repeats.
 */
static std::vector<void *> list_streams(c10::Device device)
{
    c10::impl::VirtualGuardImpl pools(device.type());
    std::vector<void *> streams = {nullptr};

    for (int priority = 0; priority >= HIGHEST_PRIORITY; priority--) {
        for (;;) {
            c10::StreamGuard guard(pools.getNewStream(device, priority));

            if (std::count(streams.begin(), streams.end(), current(device)))
                break;
            streams.push_back(current(device));
        }
    }
    return streams;
}

struct Gpu {
    std::vector<void *> streams;
    Clock::time_point next_wait;
    Clock::duration backoff = FIRST_BACKOFF;
};

bool are_others_idle(c10::Device device, bool is_worth_a_wait)
{
    static std::mutex lock;
    static auto &gpus = *new std::map<int, Gpu>;
    RelaxedCapture relaxed(device);
    std::unique_lock guard(lock);
    Gpu &gpu = gpus[device.index()];
    void *own = current(device);

    if (gpu.streams.empty())
        gpu.streams = list_streams(device);

    Clock::time_point start = Clock::now(), own_busy_until = start;
    bool may_wait = is_worth_a_wait && start >= gpu.next_wait;
    guard.unlock();
    while (std::any_of(gpu.streams.begin(), gpu.streams.end(),
                       [&](void *each) { return each != own && is_busy(each); })) {
        if (!may_wait)
            return false;
        if (Clock::now() < start + MAX_DRAIN && is_busy(own))
            own_busy_until = Clock::now();
        if (Clock::now() > own_busy_until + GRACE) {
            guard.lock();
            gpu.next_wait = Clock::now() + gpu.backoff;
            gpu.backoff = std::min(2 * gpu.backoff, MAX_BACKOFF);
            return false;
        }
        std::this_thread::sleep_for(200us);
    }
    return true;
}

int major_of(c10::Device device)
{
    constexpr int COMPUTE_CAPABILITY_MAJOR = 75;
    static const auto get_attribute = driver<int *, int, int>("cuDeviceGetAttribute");
    int major = 0;

    get_attribute(&major, COMPUTE_CAPABILITY_MAJOR, device.index());
    return major;
}

} // namespace shim::streams
