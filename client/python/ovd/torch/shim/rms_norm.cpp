/* rms_norm: ovd's own ops, and the hook of aten::_fused_rms_norm. */
#include "rms_norm.h"

#include "rows.h"

#include <ATen/ops/_fused_rms_norm_compositeimplicitautograd_dispatch.h>
#ifdef OVD_TORCH_CUDA
#include <ATen/ops/_fused_rms_norm_cuda_dispatch.h>
#endif

#include <limits>

namespace shim::rms_norm
{

static Tally tally("rms_norm");

/* A call that normalises the last `dims` dimensions. Several dimensions need contiguous tensors. */
struct Norm {
    Call call;
    Rows rows;
    at::Tensor y, rstd;

    Norm(const at::Tensor &x, int64_t dims, const Optional &weight, double eps,
         const Optional &residual = std::nullopt)
        : call(tally, x),
          rows(call, x, dims,
               x.is_contiguous() && (!is_given(residual) ||
                                     (residual->is_contiguous() && residual->sizes() == x.sizes())))
    {
        TORCH_CHECK_VALUE(x.dim() > 0, "ovd: rms_norm: tensor 'x' has no dimensions");
        rows.like_x("x", x);
        rows.like_row("weight", weight);
        if (is_given(residual))
            rows.like_x("residual", *residual);
        call.scalar("eps", eps);
    }

    void add_options(double weight_offset, bool round_before_weight, const Optional &bias)
    {
        rows.like_row("bias", bias);
        call.scalar("weight_offset", weight_offset);
        call.scalar("round_before_weight", round_before_weight);
    }

    void add_outputs(at::ScalarType out_dtype)
    {
        rows.like_x("y", y, out_dtype);
        rows.like_rstd("rstd", rstd, at::kFloat);
    }

    /* False if the call is left to aten. ovd's reference is used only where aten has no such op. */
    bool serve(bool aten_has_it)
    {
        if (!aten_has_it)
            call.run();
        return !aten_has_it || call.offer_checked();
    }

    Outputs outputs()
    {
        return {std::move(y), std::move(rstd)};
    }
};

static bool aten_has(const at::Tensor &x, const Optional &weight, double weight_offset,
                     bool round_before_weight, at::ScalarType out_dtype, const Optional &bias)
{
    return x.numel() && out_dtype == x.scalar_type() && !is_given(bias) &&
           (!is_given(weight) ||
            (weight->dtype() == x.dtype() && weight_offset == 0 && !round_before_weight));
}

/* Calls aten's own kernel, bypassing any hook. The results are contiguous. */
static Outputs stock(const at::Tensor &x, const Optional &weight, double eps)
{
    at::IntArrayRef shape = x.sizes().slice(x.dim() - 1);

#ifdef OVD_TORCH_CUDA
    if (x.is_cuda())
        return at::cuda::_fused_rms_norm(x.contiguous(), shape, weight, eps);
#endif
    return at::compositeimplicitautograd::_fused_rms_norm(x.contiguous(), shape, weight, eps);
}

static Outputs run(const at::Tensor &x, const Optional &weight, double eps, double weight_offset,
                   bool round_before_weight, at::ScalarType out_dtype, const Optional &bias)
{
    Norm norm(x, 1, weight, eps);

    norm.add_options(weight_offset, round_before_weight, bias);
    norm.add_outputs(out_dtype);
    if (norm.serve(aten_has(x, weight, weight_offset, round_before_weight, out_dtype, bias)))
        return norm.outputs();
    return stock(x, weight, eps);
}

static std::tuple<at::Tensor, at::Tensor, at::Tensor>
add_and_run(const at::Tensor &x, const Optional &weight, double eps, double weight_offset,
            bool round_before_weight, at::ScalarType out_dtype, const Optional &bias,
            const at::Tensor &residual)
{
    Norm norm(x, 1, weight, eps, residual);
    at::Tensor sum;

    norm.add_options(weight_offset, round_before_weight, bias);
    norm.add_outputs(out_dtype);
    norm.rows.like_x("residual_out", sum, x.scalar_type());
    if (!norm.serve(aten_has(x, weight, weight_offset, round_before_weight, out_dtype, bias))) {
        sum = x.add(residual).contiguous();
        std::tie(norm.y, norm.rstd) = stock(sum, weight, eps);
    }
    return {std::move(norm.y), std::move(norm.rstd), std::move(sum)};
}

static void run_in_place(at::Tensor &x, const Optional &weight, double eps, double weight_offset,
                         bool round_before_weight, const Optional &bias, const Optional &residual)
{
    prepare_to_write(x);
    if (is_given(residual))
        prepare_to_write(*residual);

    Norm norm(x, 1, weight, eps, residual);

    norm.add_options(weight_offset, round_before_weight, bias);
    norm.rows.like_x("y", x);
    if (is_given(residual))
        norm.rows.like_x("residual_out", *residual);
    norm.call.run();
}

void count_unsupported()
{
    tally.count(OVD_DECLINED, "", "unsupported");
}

Outputs offer(const at::Tensor &x, const Optional &weight, double eps, double weight_offset,
              bool round_before_weight, at::ScalarType out_dtype)
{
    Norm norm(x, 1, weight, eps);

    norm.add_options(weight_offset, round_before_weight, std::nullopt);
    norm.add_outputs(out_dtype);
    return norm.call.offer() ? norm.outputs() : Outputs();
}

static Outputs offer_or_stock(const at::Tensor &x, const Optional &weight, double eps,
                              double weight_offset, bool round_before_weight,
                              at::ScalarType out_dtype)
{
    Outputs served = offer(x, weight, eps, weight_offset, round_before_weight, out_dtype);
    if (std::get<0>(served).defined())
        return served;

    at::Tensor wide = round_before_weight ? x : x.to(at::kFloat);
    auto [y, rstd] = stock(wide, std::nullopt, eps);
    if (is_given(weight) && weight_offset != 0)
        y = y.mul(weight->to(at::kFloat).add(weight_offset));
    else if (is_given(weight))
        y = (out_dtype == at::kFloat ? y.to(at::kFloat) : y).mul(*weight);
    return {y.to(out_dtype), rstd};
}

static bool is_ours(const at::Tensor &x, at::IntArrayRef shape, const Optional &weight)
{
    return is_plain_norm(x, shape, weight) &&
           (shape.size() == 1 ||
            (x.is_contiguous() && (!is_given(weight) || weight->is_contiguous())));
}

/* `STOCK` is aten's own kernel, which computes what ovd declines. */
template <auto STOCK>
static Outputs hook(const at::Tensor &x, at::IntArrayRef shape, const Optional &weight,
                    std::optional<double> eps)
{
    if (is_ours(x, shape, weight)) {
        Norm norm(x, static_cast<int64_t>(shape.size()), weight,
                  eps.value_or(std::numeric_limits<float>::epsilon()));

        norm.add_outputs(x.scalar_type());
        if (norm.call.offer())
            return norm.outputs();
    } else {
        count_unsupported();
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
    ovd.impl("add_rms_norm", device, TORCH_FN(add_and_run));
    ovd.impl("rms_norm_in_place", device, TORCH_FN(run_in_place));
    ovd.impl("offer_rms_norm", device, TORCH_FN(offer));
    ovd.impl("module_rms_norm", device, TORCH_FN(offer_or_stock));
});

} // namespace shim::rms_norm
