/* What the shim asks the CUDA driver about PyTorch's GPUs and streams. */
#pragma once

#include <c10/core/Device.h>

namespace shim::streams
{

/* PyTorch's current stream, as a CUstream. NULL on the CPU. */
void *current(c10::Device device);

/* Whether the current stream is being captured into a CUDA graph. */
bool is_captured(c10::Device device);

/*
 * Whether all of PyTorch's streams but the current one are idle. Loading a kernel waits for every
 * stream, and blocks other threads' launches meanwhile, so it is done only then.
 */
bool are_others_idle(c10::Device device, bool is_worth_a_wait = true);

/*
 * While one exists, this thread's queries of streams and events cannot invalidate another thread's
 * capture. It does nothing for the CPU.
 */
class RelaxedCapture
{
  public:
    explicit RelaxedCapture(c10::Device device);
    RelaxedCapture(const RelaxedCapture &) = delete;
    RelaxedCapture &operator=(const RelaxedCapture &) = delete;
    ~RelaxedCapture();

  private:
    void exchange();

    static constexpr int CAPTURE_MODE_RELAXED = 2;
    bool is_on_gpu_;
    int mode_ = CAPTURE_MODE_RELAXED;
};

/* The major number of a GPU's compute capability. */
int major_of(c10::Device device);

} // namespace shim::streams
