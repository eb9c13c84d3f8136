/*
 * What an audit expects of a random sample of a call's outputs. Each op works that out with aten's
 * ops, in f32, before the kernel runs, so a call that is in place needs no copy. None of it waits
 * for the device.
 *
 * The bounds are much looser than a trial's. The daemon makes the exact check, after a mismatch.
 */
#pragma once

#include <ATen/core/Tensor.h>
#include <ovd.h>

#include <functional>
#include <random>
#include <vector>

namespace shim::audit
{

/* A sample holds about this many values at a time. A longer row is sampled alone, up to a limit. */
constexpr int64_t GPU_SAMPLE_VALUES = 1 << 18, HOST_SAMPLE_VALUES = 1 << 15;
constexpr int64_t MAX_ROW_VALUES = 1 << 20;

/* Past this size, a right kernel's f32 arithmetic may overflow. */
constexpr double HUGE_VALUE = 1e36;

/* Errors below this size may come from values that were flushed to zero on the way. */
constexpr double TINY_VALUE = 1e-20;

class Sample
{
  public:
    /* Gives the sampled elements of an output. */
    using Take = std::function<at::Tensor(const at::Tensor &)>;

    Sample(at::Device device, at::ArrayRef<ovd_view> views, at::ArrayRef<ovd_scalar> scalars);

    /* The call's tensor of that name, on the job's memory but unknown to autograd; or undefined. */
    at::Tensor tensor(std::string_view name) const;
    double scalar(std::string_view name, double otherwise = 0) const;

    /* How many rows of `length` values to sample: at least 1, or 0 if they are too long. */
    int64_t count_for(int64_t length) const;

    /* A number below `size`. The ends, where kernels are most often wrong, come up more. */
    int64_t pick(int64_t size);

    /* Copies indices to the device without waiting for it. */
    at::Tensor upload(at::IntArrayRef indices) const;

    /*
     * Picks rows of `x`, along all dimensions but its last, among them those with the largest and
     * the smallest values. The result also takes the same rows of any tensor with x's leading
     * sizes.
     */
    Take pick_rows(const at::Tensor &x, int64_t count);

    /*
     * Expects `take` of the output to be within `bound` of `value`, besides its own rounding. An
     * element is not judged if either is not finite. Does nothing if the call lacks that output.
     */
    void expect(std::string_view output, Take take, const at::Tensor &value,
                const at::Tensor &bound);

    bool is_empty() const
    {
        return expected_.empty();
    }

    /* Once the kernel is queued: one bool on the device, which is true if an element is wrong. */
    at::Tensor any_wrong() const;

  private:
    struct Expected {
        at::Tensor output;
        Take take;
        at::Tensor value, bound;
    };

    at::Device device_;
    at::ArrayRef<ovd_view> views_;
    at::ArrayRef<ovd_scalar> scalars_;
    std::minstd_rand random_;
    std::vector<Expected> expected_;
};

/* The gap between 1 and the next value of a dtype, and the least error that it always holds. */
double epsilon_of(at::ScalarType dtype);
double underflow_of(at::ScalarType dtype);

/* What a sum of that many terms may lose in f32, as a share of the sum of their magnitudes. */
double sum_error(int64_t terms);

/* `bound`, but infinite wherever `is_judged` is false. */
at::Tensor only_where(const at::Tensor &is_judged, const at::Tensor &bound);

/* Each op's expectations. They add none for a call that is empty, or has rows that are too long. */
void expect_rms_norm(Sample &sample);
void expect_rms_norm_backward(Sample &sample);
void expect_grouped_gemm(Sample &sample);
void expect_prenorm_gemm(Sample &sample);

} // namespace shim::audit
