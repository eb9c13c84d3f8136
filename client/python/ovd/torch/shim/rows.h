/* Adds the tensors of rms_norm and of its backward pass to a Call, as rows. */
#pragma once

#include "call.h"

namespace shim
{

/*
 * Treats x as the rows of a norm over its last `dims` dimensions. It must last as long as the call.
 */
class Rows
{
  public:
    /*
     * With `is_flat`, the op sees x as a matrix, so inputs that differ only in their batch
     * dimensions share one lease. That needs contiguous tensors with x's sizes, and is required if
     * dims > 1.
     */
    Rows(Call &call, const at::Tensor &x, int64_t dims, bool is_flat)
        : call_(call), sizes_(x.sizes()), rstd_sizes_(sizes_.begin(), sizes_.end()), dims_(dims),
          is_flat_(is_flat)
    {
        for (int64_t i = 0, lead = x.dim() - dims; i < x.dim(); i++) {
            flat_[i >= lead] *= sizes_[i];
            rstd_sizes_[i] = i < lead ? sizes_[i] : 1;
        }
    }

    /*
     * Each adds a tensor with the shape of x, of one row, or of rstd. The overloads with a dtype
     * add an output that is yet to be allocated.
     */
    void like_x(const char *name, const at::Tensor &tensor)
    {
        if (is_flat_)
            call_.tensor(name, tensor, flat_);
        else
            call_.tensor(name, tensor);
    }

    void like_x(const char *name, at::Tensor &tensor, at::ScalarType dtype)
    {
        call_.output(name, tensor, dtype, sizes_, is_flat_ ? flat_ : sizes_);
    }

    void like_row(const char *name, const Optional &tensor)
    {
        if (dims_ > 1 && is_given(tensor))
            call_.tensor(name, *tensor, {flat_ + 1, 1});
        else
            call_.tensor(name, tensor);
    }

    void like_row(const char *name, at::Tensor &tensor, at::ScalarType dtype)
    {
        call_.output(name, tensor, dtype, sizes_.slice(sizes_.size() - dims_), {flat_ + 1, 1});
    }

    void like_rstd(const char *name, const at::Tensor &contiguous)
    {
        call_.tensor(name, contiguous, seen_rstd());
    }

    void like_rstd(const char *name, at::Tensor &tensor, at::ScalarType dtype)
    {
        call_.output(name, tensor, dtype, rstd_sizes_, seen_rstd());
    }

  private:
    at::IntArrayRef seen_rstd() const
    {
        return is_flat_ ? at::IntArrayRef(flat_, 1) : rstd_sizes_;
    }

    Call &call_;
    at::IntArrayRef sizes_;
    c10::SmallVector<int64_t, OVD_MAX_RANK> rstd_sizes_;
    int64_t flat_[2] = {1, 1}, dims_;
    bool is_flat_;
};

/*
 * Whether ovd may take the call. Any other is left to aten, to compute or to raise its own error.
 */
inline bool is_plain_norm(const at::Tensor &x, at::IntArrayRef shape, const Optional &weight)
{
    auto dims = static_cast<int64_t>(shape.size());

    return dims >= 1 && dims <= x.dim() && x.sizes().slice(x.dim() - dims) == shape &&
           (!is_given(weight) || (weight->sizes() == shape && weight->dtype() == x.dtype()));
}

} // namespace shim
