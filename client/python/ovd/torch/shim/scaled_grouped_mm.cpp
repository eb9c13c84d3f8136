/* The hooks of aten::_scaled_grouped_mm and its _v2, which aten has only for GPUs. */
#ifdef OVD_TORCH_CUDA
#include "grouped_gemm.h"

#include <ATen/BlasBackend.h>
#include <ATen/core/IListRef.h>
#include <ATen/ops/_scaled_grouped_mm_cuda_dispatch.h>
#include <ATen/ops/_scaled_grouped_mm_v2_cuda_dispatch.h>

namespace shim::grouped_gemm::scaled
{

static at::Tensor decline()
{
    tally.count(OVD_DECLINED, "", "unsupported");
    return {};
}

/*
 * Returns an undefined tensor if the call is left to aten. The op's contract covers aten's other
 * checks. use_fast_accum is ignored: it lets aten sum less exactly, and ovd has no such mode.
 */
static at::Tensor offer(const at::Tensor &a, const at::Tensor &b, const at::Tensor &scale_a,
                        const at::Tensor &scale_b, const Optional &offs,
                        std::optional<at::ScalarType> out_dtype)
{
    if (!aten_takes_scaled(a, b, scale_a, scale_b, offs) ||
        out_dtype.value_or(at::kBFloat16) != at::kBFloat16)
        return decline();

    Call call(tally, a);

    call.tensor("scale_a", scale_a);
    call.tensor("scale_b", scale_b);
    return offer_as_aten(call, a, b, offs, at::kBFloat16, PORTABLE);
}

static at::Tensor hook(const at::Tensor &a, const at::Tensor &b, const at::Tensor &scale_a,
                       const at::Tensor &scale_b, const Optional &offs, const Optional &bias,
                       const Optional &scale_result, std::optional<at::ScalarType> out_dtype,
                       bool use_fast_accum)
{
    at::Tensor out =
        !bias && !scale_result ? offer(a, b, scale_a, scale_b, offs, out_dtype) : decline();

    if (out.defined())
        return out;
    return at::cuda::_scaled_grouped_mm(a, b, scale_a, scale_b, offs, bias, scale_result, out_dtype,
                                        use_fast_accum);
}

static bool is_row_wise(const at::ITensorListRef &scales, at::IntArrayRef recipes)
{
    return scales.size() == 1 && recipes.size() == 1 &&
           recipes[0] == static_cast<int64_t>(at::blas::ScalingType::RowWise);
}

/* The op that F.scaled_grouped_mm calls. With row scaling, aten ignores the swizzles. */
template <typename Scales>
static at::Tensor hook_v2(const at::Tensor &a, const at::Tensor &b, Scales scale_a,
                          at::IntArrayRef recipe_a, at::IntArrayRef swizzle_a, Scales scale_b,
                          at::IntArrayRef recipe_b, at::IntArrayRef swizzle_b, const Optional &offs,
                          const Optional &bias, std::optional<at::ScalarType> out_dtype,
                          at::IntArrayRef contraction_dim, bool use_fast_accum)
{
    bool is_ours = is_row_wise(scale_a, recipe_a) && is_row_wise(scale_b, recipe_b) && !bias &&
                   contraction_dim.empty();
    at::Tensor out =
        is_ours ? offer(a, b, scale_a.front(), scale_b.front(), offs, out_dtype) : decline();

    if (out.defined())
        return out;
    return at::cuda::_scaled_grouped_mm_v2(a, b, scale_a, recipe_a, swizzle_a, scale_b, recipe_b,
                                           swizzle_b, offs, bias, out_dtype, contraction_dim,
                                           use_fast_accum);
}

/* The type of a list of scales differs between releases, and a kernel must have the op's own. */
constexpr decltype(&at::cuda::_scaled_grouped_mm_v2) HOOK_V2 = hook_v2;

static Hook hooks([](torch::Library &aten) {
    aten.impl("_scaled_grouped_mm", at::kCUDA, TORCH_FN(hook));
    aten.impl("_scaled_grouped_mm_v2", at::kCUDA, TORCH_FN(HOOK_V2));
});

} // namespace shim::grouped_gemm::scaled
#endif
