/*
 * The hook of aten::rms_norm, for an x and a weight of different dtypes, as under autocast. aten
 * computes those with separate ops, in f32, and never calls _fused_rms_norm. A release that has an
 * autocast rule for the op applies it first, so that the dtypes are the same by now.
 */
#include "rms_norm.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_fused_rms_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rms_norm_compositeimplicitautograd_dispatch.h>
#include <torch/csrc/autograd/graph_task.h>

#include <limits>

namespace shim::rms_norm_mixed
{

/* Whether this may be a checkpoint's first or second run. steps.cpp has the reasons. */
static bool may_recompute()
{
    return torch::autograd::get_current_graph_task_id() >= 0 ||
           !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

/* y, or an undefined tensor if aten must compute it. x has 16 bits, and the weight 32. */
static at::Tensor serve(const at::Tensor &x, const at::Tensor &weight, double eps)
{
    bool learns = at::GradMode::is_enabled() && (x.requires_grad() || weight.requires_grad());
    rms_norm::Outputs outputs;

    {
        at::AutoDispatchBelowADInplaceOrView guard;

        outputs = rms_norm::offer(x, weight, eps, 0, false, x.scalar_type());
        /* Both runs of a checkpoint must save the same tensors, even after a denial. */
        if (!std::get<0>(outputs).defined() && learns && may_recompute())
            outputs = at::compositeimplicitautograd::_fused_rms_norm(x.contiguous(), weight.sizes(),
                                                                     weight, eps);
    }
    if (!learns || !std::get<0>(outputs).defined())
        return std::get<0>(outputs);
    /* aten saves an f32 copy of x, so a job may overwrite x before its backward pass. */
    return rms_norm::record(x.clone(), weight, std::nullopt, eps, 0, outputs);
}

/* False for all that a mode, a transform or the compiler must see as aten's own ops. */
static bool is_plain(const at::Tensor &tensor)
{
    return (tensor.is_cpu() || tensor.is_cuda()) && !tensor.is_nested() &&
           !at::isTensorSubclassLike(tensor) && !tensor._fw_grad(0).defined() &&
           !c10::impl::tls_is_dispatch_key_included(
               c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

static bool is_served_dtype(const at::Tensor &tensor)
{
    at::ScalarType dtype = tensor.scalar_type();

    return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

static bool is_ours(const at::Tensor &x, at::IntArrayRef shape, const at::Tensor &weight)
{
    auto dims = static_cast<int64_t>(shape.size());

    return is_served_dtype(x) && is_served_dtype(weight) && x.device() == weight.device() &&
           dims >= 1 && dims <= x.dim() && x.sizes().slice(x.dim() - dims) == shape &&
           weight.sizes() == shape && x.numel() && (dims == 1 || x.is_contiguous());
}

static at::Tensor hook(const at::Tensor &x, c10::SymIntArrayRef shape, const Optional &weight,
                       std::optional<double> eps)
{
    auto stock = [&](const Optional &factor) {
        return at::compositeimplicitautograd::rms_norm_symint(x, shape, factor, eps);
    };

    if (!is_plain(x) || (is_given(weight) && !is_plain(*weight)))
        return stock(weight);
    /* aten keeps this layout, and does not call _fused_rms_norm for it either. */
    bool is_channels_last = x.suggest_memory_format() != at::MemoryFormat::Contiguous;
    if (!is_channels_last && (!is_given(weight) || weight->dtype() == x.dtype()))
        return stock(weight);
    if (is_channels_last || !is_ours(x, C10_AS_INTARRAYREF_SLOW(shape), *weight)) {
        rms_norm::count_unsupported();
        return stock(weight);
    }

    at::Tensor wide = weight->to(at::kFloat);
    if (x.scalar_type() == at::kFloat)
        return stock(wide);

    at::Tensor y = serve(x.flatten(x.dim() - wide.dim()), wide.flatten(),
                         eps.value_or(std::numeric_limits<float>::epsilon()));
    if (!y.defined())
        return stock(weight);
    return wide.dim() == 1 ? y : y.view(x.sizes());
}

static Hook hooks([](torch::Library &aten) {
    aten.impl("rms_norm", c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(hook));
});

} // namespace shim::rms_norm_mixed
