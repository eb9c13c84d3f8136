/* grouped_gemm: ovd's own ops, and the hook of aten::_grouped_mm. */
#include "grouped_gemm.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_grouped_mm_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>
#ifdef OVD_TORCH_CUDA
#include <ATen/ops/_grouped_mm_cuda_dispatch.h>
#endif
#include <dlfcn.h>

namespace shim::grouped_gemm
{

using Sizes = c10::SmallVector<int64_t, 3>;

/* aten takes only rows or columns that start on these boundaries, and pads its output to them. */
constexpr int64_t ATEN_ALIGN_BYTES = 16;

/* From this much work in the mean group, aten's loop over cuBLAS beats grouped_gemm.portable. */
constexpr double LOOP_WINS_FROM_FLOP = 0x1p32;

/* The most that row_by_row may copy. */
constexpr int64_t ROW_COPY_MAX_BYTES = int64_t{1} << 30;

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

static void run_into(at::Tensor &out, const at::Tensor &a, const at::Tensor &b,
                     const Optional &offs, const Optional &counts, bool accumulate,
                     const Optional &scale_a, const Optional &scale_b)
{
    Call call(tally, a);

    prepare_to_write(out);
    add_inputs(call, a, b, offs, counts);
    add_scales(call, scale_a, scale_b);
    call.tensor("out", out);
    call.scalar("accumulate", accumulate);
    call.run();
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
    call.run();
    return out;
}

Order aten_order(const at::Tensor &matrices)
{
    if (!is_matrices(matrices) ||
        reinterpret_cast<uintptr_t>(matrices.const_data_ptr()) % ATEN_ALIGN_BYTES)
        return Order::REFUSED;

    int64_t rows = matrices.stride(-2), columns = matrices.stride(-1);
    bool by_columns = rows == 1 && columns >= std::max<int64_t>(1, matrices.size(-2));
    bool by_rows = columns == 1 && rows >= std::max<int64_t>(1, matrices.size(-1));
    if ((by_columns ? columns : rows) * matrices.element_size() % ATEN_ALIGN_BYTES)
        return Order::REFUSED;
    return by_columns ? Order::BY_COLUMNS : by_rows ? Order::BY_ROWS : Order::REFUSED;
}

int major_of(at::Device device)
{
    constexpr int COMPUTE_CAPABILITY_MAJOR = 75;
    static const auto get_attribute = reinterpret_cast<int (*)(int *, int, int)>(
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuDeviceGetAttribute"));
    int major = 0;

    get_attribute(&major, COMPUTE_CAPABILITY_MAJOR, device.index());
    return major;
}

/* aten has one kernel for bf16 on sm_90 and sm_100. Otherwise it calls cuBLAS for each group. */
static bool stock_loops_on_gpu(const at::Tensor &a)
{
    if (!a.is_cuda())
        return false;

    int major = a.scalar_type() == at::kBFloat16 ? major_of(a.device()) : 0;
    return major != 9 && major != 10;
}

/* The override that aten beats on this call, if any. */
static const char *unwanted(const at::Tensor &a, const at::Tensor &b, const Optional &offs)
{
    double flop =
        2.0 * static_cast<double>(a.size(-2) * a.size(-1)) * static_cast<double>(b.size(-1));
    bool stock_is_fast = !is_given(offs) || !stock_loops_on_gpu(a) ||
                         flop >= LOOP_WINS_FROM_FLOP * static_cast<double>(offs->numel());
    return stock_is_fast ? PORTABLE : nullptr;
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
    at::Tensor out = offer_as_aten(call, a, b, offs, a.scalar_type(), unwanted(a, b, offs));
    return out.defined() ? out : STOCK(a, b, offs, bias, out_dtype);
}

/* Form m with a copy of its group's matrix for each row. Rows past the last offset are not zero. */
static at::Tensor row_by_row(const at::Tensor &a, const at::Tensor &b, const at::Tensor &offs)
{
    at::Tensor groups = at::searchsorted(offs, at::arange(a.size(0), offs.options()), false, true)
                            .clamp_max_(b.size(0) - 1);
    at::Tensor matrices =
        b.stride(-1) == 1 ? b.index_select(0, groups) : b.mT().index_select(0, groups).mT();
    at::Tensor out = at::empty({a.size(0), b.size(-1)}, a.options());
    at::Tensor rows = out.unsqueeze(1);

    /* Autocast leaves a call with an output alone. */
    at::bmm_out(rows, a.unsqueeze(1), matrices);
    return out;
}

/* PyTorch's kernels, made to give what ovd's would: no padding, and zeros past the last offset. */
template <auto STOCK>
static at::Tensor stock_experts_mm(const at::Tensor &a, const at::Tensor &b, const at::Tensor &offs)
{
    at::AutoDispatchBelowADInplaceOrView guard;

    if (b.dim() == 2)
        return STOCK(a, b, offs, std::nullopt, std::nullopt).contiguous();

    /* In decoding most groups are empty, and aten's loop would spend its time on those. */
    bool few_rows =
        a.size(0) <= b.size(0) && a.numel() * b.size(-1) * b.element_size() <= ROW_COPY_MAX_BYTES;
    at::Tensor out = few_rows && stock_loops_on_gpu(a)
                         ? row_by_row(a, b, offs)
                         : STOCK(a, b, offs, std::nullopt, std::nullopt).contiguous();
    at::Tensor unused = at::arange(a.size(0), offs.options()).ge(offs.select(0, -1));
    return out.masked_fill_(unused.unsqueeze(1), 0);
}

/* Form m or k, from an override or else from PyTorch, whether or not the hook is on. */
template <auto STOCK>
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
    if (stock_loops_on_gpu(a) && call.is_captured())
        call.run();
    else if (!call.offer(unwanted(a, b, offs)))
        return stock_experts_mm<STOCK>(a, b, offs);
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
    if (device == at::kCPU)
        ovd.impl("experts_mm", device,
                 TORCH_FN(experts_mm<at::compositeexplicitautograd::_grouped_mm>));
#ifdef OVD_TORCH_CUDA
    if (device == at::kCUDA)
        ovd.impl("experts_mm", device, TORCH_FN(experts_mm<at::cuda::_grouped_mm>));
#endif
});

} // namespace shim::grouped_gemm
