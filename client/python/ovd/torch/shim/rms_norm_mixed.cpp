/*
 * The hook of aten::rms_norm, for an x and a weight of different dtypes, as under autocast. aten
 * computes those with separate ops, in f32, and never calls _fused_rms_norm. A release that has an
 * autocast rule for the op applies it first, so that the dtypes are the same by now.
 */
#include "rms_norm.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_fused_rms_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rms_norm_compositeimplicitautograd_dispatch.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <limits>

namespace shim::rms_norm_mixed
{

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/* The gradients in PyTorch's ops, which autograd and vmap can see through. */
static variable_list differentiable(const at::Tensor &dy, const at::Tensor &x,
                                    const at::Tensor &weight, double eps)
{
    at::Tensor wide = x.to(at::kFloat), rstd = wide.square().mean(-1, true).add(eps).rsqrt();
    at::Tensor u = wide.mul(rstd), g = dy.mul(weight);

    return {g.sub(u.mul(g.mul(u).mean(-1, true))).mul(rstd),
            dy.mul(u).sum_to_size(weight.sizes()),
            {},
            {}};
}

/* Attaches outputs that have already been computed to the autograd graph. */
struct RmsNorm : torch::autograd::Function<RmsNorm> {
    static at::Tensor forward(AutogradContext *context, const at::Tensor &x,
                              const at::Tensor &weight, double eps,
                              const rms_norm::Outputs *outputs)
    {
        context->save_for_backward({x, weight, std::get<1>(*outputs)});
        context->saved_data["eps"] = eps;
        return std::get<0>(*outputs);
    }

    static variable_list backward(AutogradContext *context, const variable_list &gradients)
    {
        static const c10::OperatorHandle op =
            c10::Dispatcher::singleton().findSchemaOrThrow("ovd::rms_norm_backward", "");
        variable_list saved = context->get_saved_variables();
        const at::Tensor &dy = gradients[0], &x = saved[0], &weight = saved[1];

        if (at::GradMode::is_enabled() || at::isTensorSubclassLike(dy))
            return differentiable(dy, x, weight, context->saved_data["eps"].toDouble());

        c10::IValue none, dweight = context->needs_input_grad(1) ? at::kFloat : none;
        torch::jit::Stack stack = {
            dy, x, saved[2], weight, none, 0.0, context->needs_input_grad(0), dweight, none};
        at::AutoDispatchBelowADInplaceOrView guard;

        op.callBoxed(stack);
        return {stack[0].toTensor(), stack[1].toTensor(), {}, {}};
    }
};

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
    return RmsNorm::apply(x.clone(), weight, eps, &outputs);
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
