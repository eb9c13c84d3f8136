/* The autograd kernels of grouped_gemm and prenorm_gemm. */
#include <ATen/ops/arange.h>

#include "gradients.h"

namespace shim::product_gradients
{

using Pair = std::tuple<at::Tensor, at::Tensor>;

/* Results that exist already. Autograd does not look inside, so it does not take them for inputs.
 */
struct Finished {
    variable_list outputs;
};

static const auto &grouped_gemm_op()
{
    static auto op =
        find_op<at::Tensor(const at::Tensor &, const at::Tensor &, const Optional &,
                           const Optional &, at::ScalarType, const Optional &, const Optional &)>(
            "ovd::grouped_gemm");

    return op;
}

static at::Tensor multiply(const at::Tensor &a, const at::Tensor &b, const at::Tensor &offs,
                           const at::Tensor &counts, at::ScalarType out_dtype)
{
    return grouped_gemm_op().call(a, b, if_defined(offs), if_defined(counts), out_dtype,
                                  std::nullopt, std::nullopt);
}

struct GroupedGemm : torch::autograd::Function<GroupedGemm> {
    static constexpr bool is_traceable = true;

    static at::Tensor forward(AutogradContext *context, const at::Tensor &a, const at::Tensor &b,
                              const Optional &offs, const Optional &counts, const Optional &,
                              const Optional &, const Finished &call)
    {
        if (a.scalar_type() != at::kFloat8_e4m3fn)
            context->save_for_backward(
                {a, b, offs.value_or(at::Tensor()), counts.value_or(at::Tensor())});
        return call.outputs[0];
    }

    /* Each gradient is a product of another form, over the same groups. */
    static variable_list backward(AutogradContext *context, const variable_list &given)
    {
        variable_list saved = context->get_saved_variables(), results(7);

        TORCH_CHECK_NOT_IMPLEMENTED(
            !saved.empty(),
            "ovd: grouped_gemm has no gradients through FP8 operands or their scales: detach them, "
            "or call it in a torch.autograd.Function whose backward quantises its own operands");

        at::Tensor a = saved[0], dy = given[0].to(a.scalar_type());
        const at::Tensor &b = saved[1], &offs = saved[2], &counts = saved[3];

        if (context->needs_input_grad(0))
            results[0] = multiply(dy, b.mT(), offs, counts, a.scalar_type());
        if (!context->needs_input_grad(1))
            return results;
        if (counts.defined()) {
            at::Tensor rows = at::arange(a.sym_size(1), counts.options());
            at::Tensor is_valid = rows.lt(counts.unsqueeze(1)).unsqueeze(2);

            a = a.where(is_valid, 0);
            dy = dy.where(is_valid, 0);
        }
        results[1] = multiply(a.mT(), dy, offs, at::Tensor(), b.scalar_type());
        return results;
    }
};

static at::Tensor grouped_gemm(c10::DispatchKeySet keys, const at::Tensor &a, const at::Tensor &b,
                               const Optional &offs, const Optional &counts,
                               at::ScalarType out_dtype, const Optional &scale_a,
                               const Optional &scale_b)
{
    at::Tensor out = run_below_autograd(grouped_gemm_op(), keys, a, b, offs, counts, out_dtype,
                                        scale_a, scale_b);

    if (!records(a, b, scale_a, scale_b))
        return out;
    return GroupedGemm::apply(a, b, offs, counts, scale_a, scale_b, Finished{{out}});
}

struct PrenormGemm : torch::autograd::Function<PrenormGemm> {
    static constexpr bool is_traceable = true;

    static variable_list forward(AutogradContext *context, const at::Tensor &a, const at::Tensor &b,
                                 const Finished &call)
    {
        context->save_for_backward({a, b});
        return call.outputs;
    }

    static variable_list backward(AutogradContext *context, const variable_list &given)
    {
        c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
        variable_list saved = context->get_saved_variables(), results(3);
        const at::Tensor &a = saved[0], &b = saved[1], &d_out = given[0], &d_sqr_sum = given[1];

        if (context->needs_input_grad(0))
            results[0] = d_out.matmul(b).addcmul(a, d_sqr_sum.unsqueeze(1), 2).to(a.scalar_type());
        if (context->needs_input_grad(1))
            results[1] = d_out.mT().matmul(a.to(at::kFloat));
        return results;
    }
};

static Pair prenorm_gemm(c10::DispatchKeySet keys, const at::Tensor &a, const at::Tensor &b)
{
    static auto op = find_op<Pair(const at::Tensor &, const at::Tensor &)>("ovd::prenorm_gemm");
    auto [out, sqr_sum] = run_below_autograd(op, keys, a, b);

    if (!records(a, b))
        return {std::move(out), std::move(sqr_sum)};

    variable_list outputs = PrenormGemm::apply(a, b, Finished{{out, sqr_sum}});
    return {std::move(outputs[0]), std::move(outputs[1])};
}

static AutogradKernels kernels([](torch::Library &ovd, c10::DispatchKey key) {
    ovd.impl("grouped_gemm", key, TORCH_FN(grouped_gemm));
    ovd.impl("prenorm_gemm", key, TORCH_FN(prenorm_gemm));
});

} // namespace shim::product_gradients
