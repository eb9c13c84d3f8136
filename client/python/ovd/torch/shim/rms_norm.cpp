/* rms_norm: ovd's own ops, and the hook of aten::_fused_rms_norm. */
#include "call.h"

#include <ATen/ops/_fused_rms_norm_compositeimplicitautograd_dispatch.h>
#ifdef OVD_TORCH_CUDA
#include <ATen/ops/_fused_rms_norm_backward_cuda_dispatch.h>
#include <ATen/ops/_fused_rms_norm_cuda_dispatch.h>
#endif

#include <limits>

namespace shim::rms_norm
{

using Outputs = std::tuple<at::Tensor, at::Tensor>;

static Tally tally("rms_norm");

/* A call that normalises the last `dims` dimensions. More than one takes contiguous tensors. */
struct Norm {
    Call call;
    at::Tensor y, rstd;
    c10::SmallVector<int64_t, OVD_MAX_RANK> rstd_sizes;
    int64_t flat[2] = {1, 1};

    Norm(const at::Tensor &x, int64_t dims, const std::optional<at::Tensor> &weight, double eps,
         at::ScalarType out_dtype)
        : call(tally, x), rstd_sizes(x.sizes().begin(), x.sizes().end())
    {
        for (int64_t i = 0, lead = x.dim() - dims; i < x.dim(); i++) {
            flat[i >= lead] *= rstd_sizes[i];
            rstd_sizes[i] = i < lead ? rstd_sizes[i] : 1;
        }

        /* Seen flat, all ways to cut the same rows into batches share one lease. */
        bool is_flat = x.is_contiguous();
        at::IntArrayRef rows(flat, 1), row(flat + 1, 1);
        if (is_flat)
            call.tensor("x", x, flat);
        else
            call.tensor("x", x);
        if (dims > 1 && is_given(weight))
            call.tensor("weight", *weight, row);
        else
            call.tensor("weight", weight);
        call.output("y", y, out_dtype, x.sizes(), is_flat ? flat : x.sizes());
        call.output("rstd", rstd, at::kFloat, rstd_sizes, is_flat ? rows : rstd_sizes);
        call.scalar("eps", eps);
    }

    Outputs outputs()
    {
        return {std::move(y), std::move(rstd)};
    }
};

template <bool OR_REFERENCE>
static std::optional<Outputs> serve(const at::Tensor &x, const std::optional<at::Tensor> &weight,
                                    double eps, double weight_offset, bool round_before_weight,
                                    at::ScalarType out_dtype)
{
    TORCH_CHECK_VALUE(x.dim() > 0, "ovd: rms_norm: tensor 'x' has no dimensions");

    Norm norm(x, 1, weight, eps, out_dtype);
    norm.call.scalar("weight_offset", weight_offset);
    norm.call.scalar("round_before_weight", round_before_weight);
    if (OR_REFERENCE)
        norm.call.run();
    else if (!norm.call.offer())
        return std::nullopt;
    return norm.outputs();
}

static Outputs run(const at::Tensor &x, const std::optional<at::Tensor> &weight, double eps,
                   double weight_offset, bool round_before_weight, at::ScalarType out_dtype)
{
    return *serve<true>(x, weight, eps, weight_offset, round_before_weight, out_dtype);
}

/* Gives two undefined tensors, which Python sees as None, if the call is declined. */
static Outputs offer(const at::Tensor &x, const std::optional<at::Tensor> &weight, double eps,
                     double weight_offset, bool round_before_weight, at::ScalarType out_dtype)
{
    return serve<false>(x, weight, eps, weight_offset, round_before_weight, out_dtype)
        .value_or(Outputs());
}

/* Here and below, `STOCK` is aten's compiled kernel itself, whatever has been put in its place. */
template <auto STOCK>
static Outputs offer_or_stock(const at::Tensor &x, const std::optional<at::Tensor> &weight,
                              double eps, double weight_offset, bool round_before_weight,
                              at::ScalarType out_dtype)
{
    if (auto served = serve<false>(x, weight, eps, weight_offset, round_before_weight, out_dtype))
        return *served;

    at::Tensor wide = round_before_weight ? x : x.to(at::kFloat);
    auto [y, rstd] = STOCK(wide.contiguous(), x.sizes().slice(x.dim() - 1), std::nullopt, eps);
    if (is_given(weight) && weight_offset != 0)
        y = y.mul(weight->to(at::kFloat).add(weight_offset));
    else if (is_given(weight))
        y = (out_dtype == at::kFloat ? y.to(at::kFloat) : y).mul(*weight);
    return {y.to(out_dtype), rstd};
}

#ifdef OVD_TORCH_CUDA
static Outputs stock_backward(const at::Tensor &dy, const at::Tensor &x, at::IntArrayRef shape,
                              const at::Tensor &rstd, const std::optional<at::Tensor> &weight,
                              std::array<bool, 2> wanted)
{
    return at::cuda::_fused_rms_norm_backward(dy, x, shape, rstd, weight, wanted);
}
#endif

/* Whatever is not, aten either computes or refuses in its own words. */
static bool is_ours(const at::Tensor &x, at::IntArrayRef shape,
                    const std::optional<at::Tensor> &weight)
{
    auto dims = static_cast<int64_t>(shape.size());

    if (dims < 1 || dims > x.dim() || x.sizes().slice(x.dim() - dims) != shape ||
        (dims > 1 && !x.is_contiguous()))
        return false;
    return !is_given(weight) || (weight->sizes() == shape && weight->dtype() == x.dtype() &&
                                 (dims == 1 || weight->is_contiguous()));
}

template <auto STOCK>
static Outputs hook(const at::Tensor &x, at::IntArrayRef shape,
                    const std::optional<at::Tensor> &weight, std::optional<double> eps)
{
    if (is_ours(x, shape, weight)) {
        Norm norm(x, static_cast<int64_t>(shape.size()), weight,
                  eps.value_or(std::numeric_limits<float>::epsilon()), x.scalar_type());
        if (norm.call.offer())
            return norm.outputs();
    } else {
        tally.count(OVD_DECLINED, "", "unsupported");
    }
    return STOCK(x, shape, weight, eps);
}

static Hook hooks([](torch::Library &aten) {
    aten.impl("_fused_rms_norm", at::kCPU,
              TORCH_FN(hook<at::compositeimplicitautograd::_fused_rms_norm>));
#ifdef OVD_TORCH_CUDA
    aten.impl("_fused_rms_norm", at::kCUDA, TORCH_FN(hook<at::cuda::_fused_rms_norm>));
#endif
});

static Kernels kernels([](torch::Library &ovd, at::DeviceType device) {
    ovd.impl("rms_norm", device, TORCH_FN(run));
    ovd.impl("offer_rms_norm", device, TORCH_FN(offer));
    if (device == at::kCPU)
        ovd.impl("module_rms_norm", device,
                 TORCH_FN(offer_or_stock<at::compositeimplicitautograd::_fused_rms_norm>));
#ifdef OVD_TORCH_CUDA
    if (device == at::kCUDA) {
        ovd.impl("module_rms_norm", device, TORCH_FN(offer_or_stock<at::cuda::_fused_rms_norm>));
        ovd.impl("stock_rms_norm_backward", device, TORCH_FN(stock_backward));
    }
#endif
});

} // namespace shim::rms_norm
