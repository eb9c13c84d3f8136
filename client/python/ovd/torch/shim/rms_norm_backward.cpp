/* rms_norm_backward: ovd's own op, and the hook of aten::_fused_rms_norm_backward. */
#include "rows.h"

#ifdef OVD_TORCH_CUDA
#include <ATen/ops/_fused_rms_norm_backward_cuda_dispatch.h>
#endif
#include <c10/util/accumulate.h>
#include <cmath>

namespace shim::rms_norm_backward
{

using Pair = std::tuple<at::Tensor, at::Tensor>;
using Mask = std::array<bool, 2>;
using Dtype = std::optional<at::ScalarType>;

/* The most strides between rows that rms_norm_backward.cuda accepts. */
constexpr int64_t MAX_ROW_STRIDES = 2;

static Tally tally("rms_norm_backward");

struct Inputs {
    at::Tensor dy, x, rstd;
    Optional weight, dresidual;
    int64_t dims = 1;
    double weight_offset = 0;
};

struct Wanted {
    bool dx;
    Dtype dweight, dbias;
};

/* Those that are not wanted stay undefined, which Python sees as None. */
struct Gradients {
    at::Tensor dx, dweight, dbias;
};

static int64_t count_rows(const at::Tensor &x, int64_t dims)
{
    return c10::multiply_integers(x.sizes().slice(0, x.dim() - dims));
}

/*
 * Whether each row is contiguous, none is repeated, and at most MAX_ROW_STRIDES strides locate
 * them.
 */
static bool has_plain_rows(const at::Tensor &tensor)
{
    at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    int64_t count = 0, outer = 0;

    for (size_t i = 0; i + 1 < sizes.size(); i++) {
        if (sizes[i] == 1)
            continue;
        if (!strides[i])
            return false;
        count += outer != sizes[i] * strides[i];
        outer = strides[i];
    }
    return strides.back() == 1 && count <= MAX_ROW_STRIDES;
}

/*
 * Copies a tensor whose layout the kernels do not take, such as the dy of `y.sum()`, which is one
 * number expanded. aten would copy it too, so a call that is then declined loses nothing.
 */
static void gather_rows(at::Tensor &tensor, int64_t dims)
{
    if (!tensor.is_contiguous() && (dims > 1 || !has_plain_rows(tensor)))
        tensor = tensor.contiguous();
}

static void gather(Inputs &in)
{
    gather_rows(in.dy, in.dims);
    gather_rows(in.x, in.dims);
    if (is_given(in.dresidual))
        gather_rows(*in.dresidual, in.dims);
    if (is_given(in.weight) && !in.weight->is_contiguous())
        in.weight = in.weight->contiguous();
    if (!in.rstd.is_contiguous())
        in.rstd = in.rstd.contiguous();
}

/* The caller has checked the sizes of dy, dresidual and rstd, which libovd may never see. */
static bool offer(Inputs &in, const Wanted &wanted, Gradients &out)
{
    gather(in);

    bool adds = wanted.dx && is_given(in.dresidual);
    Call call(tally, in.x);
    Rows rows(call, in.x, in.dims,
              in.x.is_contiguous() && in.dy.is_contiguous() &&
                  (!adds || in.dresidual->is_contiguous()));

    rows.like_x("dy", in.dy);
    rows.like_x("x", in.x);
    rows.like_rstd("rstd", in.rstd);
    rows.like_row("weight", in.weight);
    if (adds)
        rows.like_x("dresidual", *in.dresidual);
    if (wanted.dx)
        rows.like_x("dx", out.dx, in.x.scalar_type());
    if (wanted.dweight)
        rows.like_row("dweight", out.dweight, *wanted.dweight);
    if (wanted.dbias)
        rows.like_row("dbias", out.dbias, *wanted.dbias);
    call.scalar("weight_offset", in.weight_offset);
    return call.offer();
}

/* The same maths as aten's CUDA kernel, in rstd's dtype. aten has no kernel for the CPU. */
static Pair formula(const at::Tensor &dy, const at::Tensor &x, at::IntArrayRef shape,
                    const at::Tensor &rstd, const Optional &weight, Mask mask)
{
    auto dims = static_cast<int64_t>(shape.size());
    int64_t flat[] = {count_rows(x, dims), c10::multiply_integers(shape)};
    at::Tensor scale = rstd.reshape({flat[0], 1}), u = x.reshape(flat).mul(scale);
    at::Tensor wide = dy.reshape(flat).to(rstd.scalar_type()), dx, dweight;

    if (mask[0]) {
        at::Tensor g = is_given(weight) ? wide.mul(weight->reshape(flat[1])) : wide;
        dx = g.sub(u.mul(g.mul(u).mean(1, true))).mul(scale).contiguous().view(x.sizes());
    }
    if (mask[1])
        dweight = wide.mul(u).sum(0).view(shape);
    return {dx, dweight};
}

static Pair stock_on_cpu(const at::Tensor &dy, const at::Tensor &x, at::IntArrayRef shape,
                         const at::Tensor &rstd, const Optional &weight, Mask mask)
{
    TORCH_CHECK(is_plain_norm(x, shape, std::nullopt) && dy.sizes() == x.sizes(),
                "_fused_rms_norm_backward: grad_out is ", dy.sizes(), " and input is ", x.sizes(),
                ": expected the same sizes, ending in ", shape);

    auto [dx, dweight] =
        formula(dy, x, shape, rstd, weight, {mask[0], mask[1] && is_given(weight)});
    return {dx.defined() ? dx.to(x.scalar_type()) : dx,
            dweight.defined() ? dweight.to(weight->scalar_type()) : dweight};
}

/* dx and dweight, in x's dtype or f32. */
static Pair stock_gradients(Inputs in, const Wanted &wanted)
{
    Mask mask = {wanted.dx, wanted.dweight.has_value()};
    at::IntArrayRef shape = in.x.sizes().slice(in.x.dim() - 1);
    bool weighted = is_given(in.weight);

    if (weighted && in.weight_offset != 0)
        in.weight = in.weight->to(at::kFloat).add(in.weight_offset);
#ifdef OVD_TORCH_CUDA
    if (in.x.is_cuda() && in.x.numel() && (weighted || !mask[1])) {
        /* aten's kernel takes one dtype. */
        bool mixed = in.dy.dtype() != in.x.dtype() ||
                     (weighted && in.weight->dtype() != in.x.dtype()) ||
                     (mask[1] && wanted.dweight != in.x.scalar_type());
        at::ScalarType dtype = mixed ? at::kFloat : in.x.scalar_type();

        return at::cuda::_fused_rms_norm_backward(
            in.dy.to(dtype).contiguous(), in.x.to(dtype).contiguous(), shape, in.rstd,
            weighted ? Optional(in.weight->to(dtype)) : std::nullopt, mask);
    }
#endif
    return formula(in.dy, in.x, shape, in.rstd, in.weight, mask);
}

static Gradients stock(const Inputs &in, const Wanted &wanted)
{
    Gradients out;

    if (wanted.dx || wanted.dweight)
        std::tie(out.dx, out.dweight) = stock_gradients(in, wanted);
    if (wanted.dx && is_given(in.dresidual))
        out.dx.add_(*in.dresidual);
    if (wanted.dx)
        out.dx = out.dx.to(in.x.scalar_type());
    if (wanted.dweight)
        out.dweight = out.dweight.to(*wanted.dweight);
    if (wanted.dbias)
        out.dbias = in.dy.reshape({count_rows(in.x, 1), in.x.size(-1)})
                        .sum(0, false, at::kFloat)
                        .to(*wanted.dbias);
    return out;
}

static void check_like_x(const char *name, const at::Tensor &tensor, const at::Tensor &x)
{
    TORCH_CHECK_VALUE(tensor.sizes() == x.sizes(), "ovd: rms_norm_backward: tensor '", name,
                      "' is ", tensor.sizes(), ": expected x's sizes, ", x.sizes());
}

static std::tuple<at::Tensor, at::Tensor, at::Tensor>
offer_or_stock(const at::Tensor &dy, const at::Tensor &x, const at::Tensor &rstd,
               const Optional &weight, const Optional &dresidual, double weight_offset, bool dx,
               Dtype dweight, Dtype dbias)
{
    TORCH_CHECK_VALUE(x.dim() > 0, "ovd: rms_norm_backward: tensor 'x' has no dimensions");
    check_like_x("dy", dy, x);
    if (is_given(dresidual))
        check_like_x("dresidual", *dresidual, x);
    TORCH_CHECK_VALUE(rstd.numel() == count_rows(x, 1), "ovd: rms_norm_backward: tensor 'rstd' is ",
                      rstd.sizes(), ": expected a number for each row of x, which is ", x.sizes());
    TORCH_CHECK_VALUE(!is_given(weight) || weight->sizes() == x.sizes().slice(x.dim() - 1),
                      "ovd: rms_norm_backward: tensor 'weight' is ", weight->sizes(),
                      ": expected one row of x, which is ", x.sizes());
    TORCH_CHECK_VALUE(is_given(weight) ? std::isfinite(weight_offset) : weight_offset == 0,
                      "ovd: rms_norm_backward: weight_offset is ", weight_offset,
                      ": expected a finite number, and 0 with no weight");

    Inputs in = {dy, x, rstd, weight, dresidual, 1, weight_offset};
    Wanted wanted = {dx, dweight, dbias};
    Gradients out;

    if ((dx || dweight || dbias) && !offer(in, wanted, out))
        out = stock(in, wanted);
    return {std::move(out.dx), std::move(out.dweight), std::move(out.dbias)};
}

/* `STOCK` is aten's own kernel, which computes what ovd declines. */
template <auto STOCK>
static Pair hook(const at::Tensor &dy, const at::Tensor &x, at::IntArrayRef shape,
                 const at::Tensor &rstd, const Optional &weight, Mask mask)
{
    auto dims = static_cast<int64_t>(shape.size());

    if (!is_plain_norm(x, shape, weight) || dy.sizes() != x.sizes() || dy.dtype() != x.dtype() ||
        rstd.scalar_type() != at::kFloat || rstd.numel() != count_rows(x, dims) ||
        !(mask[1] ? is_given(weight) : mask[0])) {
        tally.count(OVD_DECLINED, "", "unsupported");
        return STOCK(dy, x, shape, rstd, weight, mask);
    }

    Inputs in = {dy, x, rstd, weight, std::nullopt, dims};
    Gradients out;

    if (offer(in, {mask[0], mask[1] ? Dtype(x.scalar_type()) : std::nullopt, std::nullopt}, out))
        return {std::move(out.dx), std::move(out.dweight)};
    return STOCK(in.dy, in.x, shape, in.rstd, in.weight, mask);
}

static Hook hooks([](torch::Library &aten) {
    /*
     * Once the forward op has a CPU kernel, autograd calls the backward op, for which aten has
     * none. So register one permanently, beneath the hook, since a graph may outlive disable().
     */
    [[maybe_unused]] static torch::Library &lasting = session_new_library("aten")->impl(
        "_fused_rms_norm_backward", at::kCPU, TORCH_FN(stock_on_cpu));

    aten.impl("_fused_rms_norm_backward", at::kCPU, TORCH_FN(hook<stock_on_cpu>));
#ifdef OVD_TORCH_CUDA
    aten.impl("_fused_rms_norm_backward", at::kCUDA,
              TORCH_FN(hook<at::cuda::_fused_rms_norm_backward>));
#endif
});

static Kernels kernels([](torch::Library &ovd, at::DeviceType device) {
    ovd.impl("rms_norm_backward", device, TORCH_FN(offer_or_stock));
});

} // namespace shim::rms_norm_backward
