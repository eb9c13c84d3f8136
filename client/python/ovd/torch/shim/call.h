/* One call of an op on PyTorch tensors, through libovd. */
#pragma once

#include <ATen/core/Tensor.h>
#include <ovd.h>

#include <chrono>
#include <exception>

#include "audit.h"
#include "session.h"

namespace shim
{

using Optional = std::optional<at::Tensor>;

/*
 * Add the tensors and scalars, and then call offer, offer_checked or run. Sizes and strides are
 * borrowed, so they must last as long as the call.
 */
class Call
{
  public:
    /* It runs on the device of `first`, and on that device's current stream. */
    Call(Tally &tally, const at::Tensor &first) : tally_(tally), device_(first.device())
    {
    }

    /*
     * Adds an input, or an output that exists. With `sizes`, the op sees a contiguous tensor as
     * that shape.
     */
    void tensor(const char *name, const at::Tensor &tensor);
    void tensor(const char *name, const at::Tensor &tensor, at::IntArrayRef sizes);
    void tensor(const char *name, const Optional &tensor);

    /*
     * Adds an output that is allocated, into `tensor`, only if the call is served. It has `sizes`,
     * and is contiguous unless it has `strides`. The op sees it with the sizes `seen`.
     */
    void output(const char *name, at::Tensor &tensor, at::ScalarType dtype, at::IntArrayRef sizes,
                at::IntArrayRef seen, at::IntArrayRef strides = {});

    void scalar(const char *name, double value);

    /*
     * Has ovd serve the call. False if it does not, for whatever reason. `unwanted` is as in
     * ovd_call.
     */
    bool offer(const char *unwanted = nullptr);

    /* As offer, but throws if the call breaks the op's contract. */
    bool offer_checked(const char *unwanted = nullptr);

    /*
     * Always serves the call, with the reference if need be. Throws if it breaks the op's contract.
     */
    void run();

  private:
    static constexpr size_t MAX_TENSORS = 8, MAX_SCALARS = 4;

    struct Output {
        at::Tensor *tensor;
        at::ScalarType dtype;
        at::IntArrayRef sizes, strides;
    };

    void add(const char *name, const void *data, at::ScalarType dtype, at::IntArrayRef sizes,
             const int64_t *strides);
    void add(const char *name, const at::Tensor &tensor, at::IntArrayRef sizes,
             const int64_t *strides);
    int dispatch(uint64_t flags, const char *unwanted, ovd_call_result &result);
    static void *allocate(void *context, int index, uint64_t bytes) noexcept;
    static int may_load(void *context) noexcept;
    static uint32_t sample(void *context, const char *class_id, uint32_t calls) noexcept;
    static int while_waiting(void *context) noexcept;
    bool leave_after_error();

    Tally &tally_;
    at::Device device_;
    ovd_view views_[MAX_TENSORS];
    Output outputs_[MAX_TENSORS];
    ovd_scalar scalars_[MAX_SCALARS];
    size_t view_count_ = 0, scalar_count_ = 0;
    std::string obstacle_; /* why libovd cannot be asked, or why it failed */
    std::chrono::steady_clock::time_point wait_began_;
    at::Tensor workspace_;
    audit::Handle audit_;       /* empty unless this call is being audited */
    std::exception_ptr thrown_; /* by an allocation, to be thrown again once libovd has returned */
};

inline bool is_given(const Optional &tensor)
{
    return tensor && tensor->defined();
}

/*
 * Call this before adding a tensor that the op will change. Throws if PyTorch forbids the change.
 */
inline void prepare_to_write(const at::Tensor &tensor)
{
    tensor.unsafeGetTensorImpl()->bump_version();
    /* Asking for the address is what gives a copy-on-write tensor memory of its own. */
    tensor.mutable_data_ptr();
}

} // namespace shim
