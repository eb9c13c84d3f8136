/* grouped_gemm: ovd's own ops, and the hook of aten::_grouped_mm. */
#include "call.h"

#include <ATen/ops/_grouped_mm_compositeexplicitautograd_dispatch.h>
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

static Tally tally("grouped_gemm");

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

static void run_into(at::Tensor &out, const at::Tensor &a, const at::Tensor &b,
                     const Optional &offs, const Optional &counts, bool accumulate)
{
    Call call(tally, a);

    prepare_to_write(out);
    add_inputs(call, a, b, offs, counts);
    call.tensor("out", out);
    call.scalar("accumulate", accumulate);
    call.run();
}

static at::Tensor run(const at::Tensor &a, const at::Tensor &b, const Optional &offs,
                      const Optional &counts, at::ScalarType out_dtype)
{
    Sizes sizes = out_sizes(a, b, offs);
    Call call(tally, a);
    at::Tensor out;

    add_inputs(call, a, b, offs, counts);
    if (is_given(counts)) {
        out = at::zeros(sizes, a.options().dtype(out_dtype));
        call.tensor("out", out);
    } else {
        call.output("out", out, out_dtype, sizes, sizes);
    }
    call.run();
    return out;
}

/* So that a program does not come to depend on the hook, it takes only what aten would. */
static bool aten_takes(const at::Tensor &matrices)
{
    if (!is_matrices(matrices))
        return false;

    int64_t rows = matrices.stride(-2), columns = matrices.stride(-1);
    bool by_columns = rows == 1 && columns >= std::max<int64_t>(1, matrices.size(-2));
    bool by_rows = columns == 1 && rows >= std::max<int64_t>(1, matrices.size(-1));
    return (by_columns || by_rows) &&
           (by_columns ? columns : rows) * matrices.element_size() % ATEN_ALIGN_BYTES == 0 &&
           reinterpret_cast<uintptr_t>(matrices.const_data_ptr()) % ATEN_ALIGN_BYTES == 0;
}

static int major_of(at::Device device)
{
    constexpr int COMPUTE_CAPABILITY_MAJOR = 75;
    static const auto get_attribute = reinterpret_cast<int (*)(int *, int, int)>(
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuDeviceGetAttribute"));
    int major = 0;

    get_attribute(&major, COMPUTE_CAPABILITY_MAJOR, device.index());
    return major;
}

/* aten has one kernel for bf16 on sm_90 and sm_100. Otherwise it calls cuBLAS for each group. */
static bool stock_is_fast(const at::Tensor &a, const at::Tensor &b, const Optional &offs)
{
    if (!a.is_cuda() || !is_given(offs))
        return true;

    int major = a.scalar_type() == at::kBFloat16 ? major_of(a.device()) : 0;
    double flop =
        2.0 * static_cast<double>(a.size(-2) * a.size(-1)) * static_cast<double>(b.size(-1));
    return major == 9 || major == 10 ||
           flop >= LOOP_WINS_FROM_FLOP * static_cast<double>(offs->numel());
}

template <auto STOCK>
static at::Tensor hook(const at::Tensor &a, const at::Tensor &b, const Optional &offs,
                       const Optional &bias, std::optional<at::ScalarType> out_dtype)
{
    if (!aten_takes(a) || !aten_takes(b) || is_given(bias) ||
        out_dtype.value_or(a.scalar_type()) != a.scalar_type()) {
        tally.count(OVD_DECLINED, "", "unsupported");
        return STOCK(a, b, offs, bias, out_dtype);
    }

    Sizes sizes = out_sizes(a, b, offs);
    int64_t grain = ATEN_ALIGN_BYTES / a.element_size();
    int64_t row = (sizes.back() + grain - 1) / grain * grain;
    int64_t strides[] = {a.size(-2) * row, row, 1};
    Call call(tally, a);
    at::Tensor out;

    add_inputs(call, a, b, offs, std::nullopt);
    call.output("out", out, a.scalar_type(), sizes, sizes,
                {strides + 3 - sizes.size(), sizes.size()});
    if (call.offer(stock_is_fast(a, b, offs) ? "grouped_gemm.portable" : nullptr))
        return out;
    return STOCK(a, b, offs, bias, out_dtype);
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
});

} // namespace shim::grouped_gemm
