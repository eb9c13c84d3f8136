/* prenorm_gemm, which aten has no op for. */
#include "call.h"

namespace shim::prenorm_gemm
{

static Tally tally("prenorm_gemm");

static std::tuple<at::Tensor, at::Tensor> run(const at::Tensor &a, const at::Tensor &b)
{
    TORCH_CHECK_VALUE(a.dim() == 2 && b.dim() == 2, "ovd: prenorm_gemm: a is ", a.sizes(),
                      " and b is ", b.sizes(), ": expected 2 dimensions");

    int64_t sizes[] = {a.size(0), b.size(0)};
    at::IntArrayRef rows(sizes, 1);
    Call call(tally, a);
    at::Tensor out, sqr_sum;

    call.tensor("a", a);
    call.tensor("b", b);
    call.output("out", out, at::kFloat, sizes, sizes);
    call.output("sqr_sum", sqr_sum, at::kFloat, rows, rows);
    call.run();
    return {std::move(out), std::move(sqr_sum)};
}

static Kernels kernels([](torch::Library &ovd, at::DeviceType device) {
    ovd.impl("prenorm_gemm", device, TORCH_FN(run));
});

} // namespace shim::prenorm_gemm
