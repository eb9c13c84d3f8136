/* grouped_gemm: ovd's own ops, and the hook of aten::_grouped_mm. */
#include "grouped_gemm.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_grouped_mm_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/zeros.h>
#ifdef OVD_TORCH_CUDA
#include <ATen/ops/_grouped_mm_cuda_dispatch.h>
#endif

#include "streams.h"

namespace shim::grouped_gemm
{

using Sizes = c10::SmallVector<int64_t, 3>;

Tally tally("grouped_gemm");

static bool is_matrices(const at::Tensor &tensor)
{
    return tensor.dim() == 2 || tensor.dim() == 3;
}

static Sizes out_sizes(const at::Tensor &a, const at::Tensor &b, const Optional &offs)
{
    TORCH_CHECK_VALUE(is_matrices(a) && is_matrices(b), "ovd: grouped_gemm: a is ", a.sizes(),
                      " and b is ", b.sizes(), ": expected 2 or 3 dimensions");
    if (a.dim() != b.dim())
        return {a.size(-2), b.size(-1)};
    return {a.dim() == 3 ? a.size(0) : is_given(offs) ? offs->numel() : 0, a.size(-2), b.size(-1)};
}

static void add_inputs(Call &call, const at::Tensor &a, const at::Tensor &b, const Optional &offs,
                       const Optional &counts)
{
    call.tensor("a", a);
    call.tensor("b", b);
    call.tensor("offs", offs);
    call.tensor("counts", counts);
}

static void add_scales(Call &call, const Optional &scale_a, const Optional &scale_b)
{
    call.tensor("scale_a", scale_a);
    call.tensor("scale_b", scale_b);
}

/*
 * Returns aten's result, or nothing if an override or the reference has written the call's output.
 * `is_plain` means that the call has no counts and does not accumulate, which aten cannot do.
 */
static Optional serve_or_leave(Call &call, const Product &product, bool is_plain)
{
    Stock stock = is_plain ? stock_for(product) : Stock::NONE;

    if (stock == Stock::NONE)
        call.run();
    else if (!call.offer_checked(product.a.is_cuda() ? unwanted(product.a, product.b, product.offs,
                                                                stock == Stock::LOOP)
                                                     : nullptr))
        return stock_product(product, stock);
    return std::nullopt;
}

static void run_into(at::Tensor &out, const at::Tensor &a, const at::Tensor &b,
                     const Optional &offs, const Optional &counts, bool accumulate,
                     const Optional &scale_a, const Optional &scale_b)
{
    Call call(tally, a);
    Optional stock;

    prepare_to_write(out);
    add_inputs(call, a, b, offs, counts);
    add_scales(call, scale_a, scale_b);
    call.tensor("out", out);
    call.scalar("accumulate", accumulate);
    try {
        stock = serve_or_leave(call, {a, b, offs, scale_a, scale_b, out.scalar_type()},
                               !accumulate && !is_given(counts));
    } catch (const c10::OutOfMemoryError &) {
        /* aten needs room for a second output, and the reference does not. */
        call.run();
    }
    if (stock) {
        at::AutoDispatchBelowADInplaceOrView guard;

        out.copy_(*stock);
    }
}

static at::Tensor run(const at::Tensor &a, const at::Tensor &b, const Optional &offs,
                      const Optional &counts, at::ScalarType out_dtype, const Optional &scale_a,
                      const Optional &scale_b)
{
    Sizes sizes = out_sizes(a, b, offs);
    Call call(tally, a);
    at::Tensor out;

    add_inputs(call, a, b, offs, counts);
    add_scales(call, scale_a, scale_b);
    if (is_given(counts)) {
        out = at::zeros(sizes, a.options().dtype(out_dtype));
        call.tensor("out", out);
    } else {
        call.output("out", out, out_dtype, sizes, sizes);
    }

    Optional stock =
        serve_or_leave(call, {a, b, offs, scale_a, scale_b, out_dtype}, !is_given(counts));
    return stock.value_or(out);
}

at::Tensor offer_as_aten(Call &call, const at::Tensor &a, const at::Tensor &b, const Optional &offs,
                         at::ScalarType out_dtype, const char *unwanted)
{
    Sizes sizes = out_sizes(a, b, offs);
    int64_t grain = ATEN_ALIGN_BYTES / static_cast<int64_t>(c10::elementSize(out_dtype));
    int64_t row = (sizes.back() + grain - 1) / grain * grain;
    int64_t strides[] = {a.size(-2) * row, row, 1};
    at::Tensor out;

    add_inputs(call, a, b, offs, std::nullopt);
    call.output("out", out, out_dtype, sizes, sizes, {strides + 3 - sizes.size(), sizes.size()});
    return call.offer(unwanted) ? out : at::Tensor();
}

template <auto STOCK>
static at::Tensor hook(const at::Tensor &a, const at::Tensor &b, const Optional &offs,
                       const Optional &bias, std::optional<at::ScalarType> out_dtype)
{
    if (aten_order(a) == Order::REFUSED || aten_order(b) == Order::REFUSED || is_given(bias) ||
        out_dtype.value_or(a.scalar_type()) != a.scalar_type()) {
        tally.count(OVD_DECLINED, "", "unsupported");
        return STOCK(a, b, offs, bias, out_dtype);
    }

    Call call(tally, a);
    at::Tensor out = offer_as_aten(call, a, b, offs, a.scalar_type(),
                                   unwanted(a, b, offs, stock_loops_on_gpu(a)));
    return out.defined() ? out : STOCK(a, b, offs, bias, out_dtype);
}

/* Form m or k, from an override or else from PyTorch, whether or not the hook is on. */
static at::Tensor experts_mm(const at::Tensor &a, const at::Tensor &b, const at::Tensor &offs)
{
    TORCH_CHECK_VALUE(a.dim() == 2, "ovd: experts_mm: a is ", a.sizes(), ": expected 2 dimensions");

    Sizes sizes = out_sizes(a, b, offs);
    if (!a.numel() || !b.numel())
        return at::zeros(sizes, a.options());

    Call call(tally, a);
    at::Tensor out;

    add_inputs(call, a, b, offs, std::nullopt);
    call.output("out", out, a.scalar_type(), sizes, sizes);
    /* aten's loop reads the offsets on the host, which a graph cannot do. */
    if (stock_loops_on_gpu(a) && streams::is_captured(a.device()))
        call.run();
    else if (!call.offer(unwanted(a, b, offs, stock_loops_on_gpu(a))))
        return stock_experts_mm(a, b, offs);
    return out;
}

static Hook hooks([](torch::Library &aten) {
    aten.impl("_grouped_mm", at::kCPU, TORCH_FN(hook<at::compositeexplicitautograd::_grouped_mm>));
#ifdef OVD_TORCH_CUDA
    aten.impl("_grouped_mm", at::kCUDA, TORCH_FN(hook<at::cuda::_grouped_mm>));
#endif
});

static Kernels kernels([](torch::Library &ovd, at::DeviceType device) {
    ovd.impl("grouped_gemm", device, TORCH_FN(run));
    ovd.impl("grouped_gemm_into", device, TORCH_FN(run_into));
    ovd.impl("experts_mm", device, TORCH_FN(experts_mm));
});

} // namespace shim::grouped_gemm
