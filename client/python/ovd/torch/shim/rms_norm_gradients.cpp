/* The autograd kernels of the norm's ops. */
#include "gradients.h"
#include "rms_norm.h"

namespace shim::rms_norm_gradients
{

using Dtype = std::optional<at::ScalarType>;
using Pair = rms_norm::Outputs;
using Triple = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

/* A call that has run. `sum` is undefined unless it had a residual. */
struct Finished {
    at::Tensor y, rstd, sum;
    double eps, weight_offset;
};

/* What the backward pass has. `x` is the tensor that was normalised, which may be the sum. */
struct Saved {
    at::Tensor x, weight, rstd;
    double eps, weight_offset;
};

struct Wanted {
    bool dx;
    Dtype dweight, dbias;
};

/* For create_graph and for batched gradients. rstd is computed again, so that autograd sees it
 * depend on x. */
static Triple differentiable(const Saved &saved, at::Tensor dy, const at::Tensor &dsum,
                             const Wanted &wanted)
{
    at::Tensor x = saved.x.to(at::kFloat);
    at::Tensor rstd = x.pow(2).mean(-1, true).add(saved.eps).rsqrt(), u = x.mul(rstd);
    c10::SymIntArrayRef row = x.sym_sizes().slice(x.dim() - 1);

    dy = dy.to(at::kFloat);

    at::Tensor g =
        saved.weight.defined() ? dy.mul(saved.weight.to(at::kFloat).add(saved.weight_offset)) : dy;
    at::Tensor dx = rstd.mul(g.sub(u.mul(g.mul(u).mean(-1, true))));

    return {dsum.defined() ? dx.add(dsum) : dx,
            wanted.dweight ? dy.mul(u).sum_to_size_symint(row) : at::Tensor(),
            wanted.dbias ? dy.sum_to_size_symint(row) : at::Tensor()};
}

/* dx, dweight and dbias. Autograd casts them. */
static Triple gradients(const Saved &saved, const at::Tensor &dy, const at::Tensor &dsum,
                        const Wanted &wanted)
{
    static auto op =
        find_op<Triple(const at::Tensor &, const at::Tensor &, const at::Tensor &, const Optional &,
                       const Optional &, double, bool, Dtype, Dtype)>("ovd::rms_norm_backward");

    constexpr c10::DispatchKeySet BATCHED(
        {c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched});

    if (c10::GradMode::is_enabled() || dy.key_set().has_any(BATCHED))
        return differentiable(saved, dy, dsum, wanted);

    at::AutoDispatchBelowADInplaceOrView guard;
    return op.call(dy, saved.x, saved.rstd, if_defined(saved.weight), if_defined(dsum),
                   saved.weight_offset, wanted.dx, wanted.dweight, wanted.dbias);
}

struct RmsNorm : torch::autograd::Function<RmsNorm> {
    static constexpr bool is_traceable = true;

    static variable_list forward(AutogradContext *context, const at::Tensor &x,
                                 const Optional &weight, const Optional &bias, const Optional &,
                                 const Finished &call)
    {
        bool has_sum = call.sum.defined();

        context->save_for_backward(
            {has_sum ? call.sum : x, weight.value_or(at::Tensor()), call.rstd});
        context->saved_data["eps"] = call.eps;
        context->saved_data["offset"] = call.weight_offset;
        if (is_given(bias))
            context->saved_data["bias"] = bias->scalar_type();
        context->set_materialize_grads(false);
        return has_sum ? variable_list{call.y, call.sum} : variable_list{call.y};
    }

    static variable_list backward(AutogradContext *context, const variable_list &given)
    {
        auto &data = context->saved_data;
        bool has_sum = given.size() > 1, has_bias = data.count("bias");
        at::Tensor dx = has_sum ? given[1] : at::Tensor(), dweight, dbias;

        if (given[0].defined()) {
            variable_list tensors = context->get_saved_variables();
            Saved saved = {tensors[0], tensors[1], tensors[2], data["eps"].toDouble(),
                           data["offset"].toDouble()};
            /* Autograd numbers only the tensors that were given. */
            size_t input = 0;
            Wanted wanted = {context->needs_input_grad(input++), {}, {}};

            if (saved.weight.defined() && context->needs_input_grad(input++))
                wanted.dweight = saved.weight.scalar_type();
            if (has_bias && context->needs_input_grad(input++))
                wanted.dbias = data["bias"].toScalarType();
            wanted.dx |= has_sum && context->needs_input_grad(input);
            std::tie(dx, dweight, dbias) = gradients(saved, given[0], dx, wanted);
        }
        return {dx, dweight, dbias, has_sum ? dx : at::Tensor(), at::Tensor()};
    }
};

static Pair run(c10::DispatchKeySet keys, const at::Tensor &x, const Optional &weight, double eps,
                double weight_offset, bool round_before_weight, at::ScalarType out_dtype,
                const Optional &bias)
{
    static auto op = find_op<Pair(const at::Tensor &, const Optional &, double, double, bool,
                                  at::ScalarType, const Optional &)>("ovd::rms_norm");
    Pair outputs = run_below_autograd(op, keys, x, weight, eps, weight_offset, round_before_weight,
                                      out_dtype, bias);

    if (records(x, weight, bias))
        std::get<0>(outputs) = rms_norm::record(x, weight, bias, eps, weight_offset, outputs);
    return outputs;
}

static Triple add_and_run(c10::DispatchKeySet keys, const at::Tensor &x, const Optional &weight,
                          double eps, double weight_offset, bool round_before_weight,
                          at::ScalarType out_dtype, const Optional &bias,
                          const at::Tensor &residual)
{
    static auto op =
        find_op<Triple(const at::Tensor &, const Optional &, double, double, bool, at::ScalarType,
                       const Optional &, const at::Tensor &)>("ovd::add_rms_norm");
    auto [y, rstd, sum] = run_below_autograd(op, keys, x, weight, eps, weight_offset,
                                             round_before_weight, out_dtype, bias, residual);

    if (!records(x, weight, bias, residual))
        return {std::move(y), std::move(rstd), std::move(sum)};

    variable_list outputs = RmsNorm::apply(x, weight, bias, Optional(residual),
                                           Finished{y, rstd, sum, eps, weight_offset});
    return {std::move(outputs[0]), std::move(rstd), std::move(outputs[1])};
}

/* For both ops of patched modules, which have one schema. */
template <const char *NAME>
static Pair run_for_module(c10::DispatchKeySet keys, const at::Tensor &x, const Optional &weight,
                           double eps, double weight_offset, bool round_before_weight,
                           at::ScalarType out_dtype)
{
    static auto op =
        find_op<Pair(const at::Tensor &, const Optional &, double, double, bool, at::ScalarType)>(
            NAME);
    Pair outputs =
        run_below_autograd(op, keys, x, weight, eps, weight_offset, round_before_weight, out_dtype);
    at::Tensor &y = std::get<0>(outputs);

    if (y.defined() && records(x, weight))
        y = rms_norm::record(x, weight, std::nullopt, eps, weight_offset, outputs);
    return outputs;
}

static constexpr char OFFER[] = "ovd::offer_rms_norm", OFFER_OR_STOCK[] = "ovd::module_rms_norm";

static AutogradKernels kernels([](torch::Library &ovd, c10::DispatchKey key) {
    ovd.impl("rms_norm", key, TORCH_FN(run));
    ovd.impl("add_rms_norm", key, TORCH_FN(add_and_run));
    ovd.impl(OFFER, key, TORCH_FN(run_for_module<OFFER>));
    ovd.impl(OFFER_OR_STOCK, key, TORCH_FN(run_for_module<OFFER_OR_STOCK>));
});

} // namespace shim::rms_norm_gradients

at::Tensor shim::rms_norm::record(const at::Tensor &x, const Optional &weight, const Optional &bias,
                                  double eps, double weight_offset, const Outputs &outputs)
{
    const auto &[y, rstd] = outputs;

    return rms_norm_gradients::RmsNorm::apply(
        x, weight, bias, Optional(),
        rms_norm_gradients::Finished{y, rstd, {}, eps, weight_offset})[0];
}
