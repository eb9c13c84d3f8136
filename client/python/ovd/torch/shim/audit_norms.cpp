/* What an audit expects of rms_norm and rms_norm_backward. docs/reference/ops.md has the maths. */
#include "audit_sample.h"

#include <cmath>

namespace shim::audit
{

/* What a sum over a row may lose in one f32 accumulator, as a share of its terms' magnitudes. */
constexpr double ROW_ERROR = 3e-3;

/* Below this mean of a row's squares, those that underflow in f32 may matter. */
constexpr double LEAST_MEAN = 1e-30;

/* Outside this range of rstd, a right kernel's powers of it may leave the range of f32. */
constexpr double LEAST_RSTD = 1e-9, MOST_RSTD = 1e7;

struct Factor {
    at::Tensor value, size; /* undefined if there is no weight */
};

/* weight + weight_offset, and its size before any cancelling. */
static Factor factor_of(const Sample &sample)
{
    at::Tensor weight = sample.tensor("weight");
    double offset = sample.scalar("weight_offset");

    if (!weight.defined())
        return {};
    weight = weight.to(at::kFloat);
    return {weight.add(offset), weight.abs().add_(std::abs(offset))};
}

void expect_rms_norm(Sample &sample)
{
    at::Tensor x = sample.tensor("x"), residual = sample.tensor("residual");
    int64_t count = x.numel() ? sample.count_for(x.size(-1)) : 0;

    if (!count)
        return;

    Sample::Take take = sample.pick_rows(x, count);
    at::Tensor h = (residual.defined() ? take(x).add_(take(residual)) : take(x)).to(at::kFloat);
    if (residual.defined())
        sample.expect("residual_out", take, h, h.new_zeros({}));

    at::Tensor squares = h.square().sum(-1, true), mean = squares.div(x.size(-1));
    at::Tensor shifted = mean.add(sample.scalar("eps")), rstd = shifted.rsqrt();
    /* The sum must neither overflow, nor underflow, nor be cancelled by a negative eps. */
    at::Tensor is_judged =
        squares.lt(HUGE_VALUE).logical_and_(shifted.gt(mean.mul(0.5).add_(LEAST_MEAN)));
    sample.expect("rstd", take, rstd, only_where(is_judged, rstd.mul(ROW_ERROR)));

    at::ScalarType u_dtype =
        sample.scalar("round_before_weight") != 0 ? x.scalar_type() : at::kFloat;
    at::Tensor y = h.mul(rstd), bias = sample.tensor("bias");
    at::Tensor bound = y.abs().mul_(ROW_ERROR + epsilon_of(u_dtype)).add_(underflow_of(u_dtype));
    if (Factor factor = factor_of(sample); factor.value.defined()) {
        y.mul_(factor.value);
        bound.mul_(factor.size);
    }
    if (bias.defined())
        y.add_(bias);
    sample.expect("y", take, y, only_where(is_judged, bound));
}

static at::Tensor is_ordinary(const at::Tensor &rstd)
{
    return rstd.gt(LEAST_RSTD).logical_and_(rstd.lt(MOST_RSTD));
}

static void expect_dx(Sample &sample, const at::Tensor &x)
{
    int64_t count = sample.count_for(x.size(-1));

    if (!count || !sample.tensor("dx").defined())
        return;

    Sample::Take take = sample.pick_rows(x, count);
    at::Tensor rstd = take(sample.tensor("rstd")), u = take(x).mul(rstd);
    at::Tensor g = take(sample.tensor("dy")).to(at::kFloat), g_size = g.abs();
    if (Factor factor = factor_of(sample); factor.value.defined()) {
        g.mul_(factor.value);
        g_size.mul_(factor.size);
    }

    at::Tensor dx = g.sub_(u.mul(g.mul(u).mean(-1, true))).mul_(rstd);
    at::Tensor terms = g_size.mul(u.abs_()).sum(-1, true);
    at::Tensor bound = g_size.add_(u.mul_(terms.div(x.size(-1)))).mul_(rstd.mul(ROW_ERROR));
    if (at::Tensor dresidual = sample.tensor("dresidual"); dresidual.defined())
        dx.add_(take(dresidual));

    at::Tensor is_judged = is_ordinary(rstd).logical_and_(terms.lt(HUGE_VALUE * LEAST_RSTD));
    sample.expect("dx", take, dx, only_where(is_judged, bound));
}

static void expect_column_sums(Sample &sample, const at::Tensor &x)
{
    int64_t n = x.size(-1), m = x.numel() / n, count = std::min(sample.count_for(m), n);

    if (!count || !(sample.tensor("dweight").defined() || sample.tensor("dbias").defined()))
        return;

    int64_t step = (n + count - 1) / count, first = sample.pick(n) % step;
    auto take = [=](const at::Tensor &tensor) { return tensor.slice(-1, first, n, step); };
    auto expect_sum = [&](const char *output, const at::Tensor &terms) {
        at::Tensor size = terms.abs().sum(0);

        sample.expect(output, take, terms.sum(0),
                      only_where(size.lt(HUGE_VALUE * LEAST_RSTD), size.mul(sum_error(m))));
    };
    at::Tensor dy = take(sample.tensor("dy")).to(at::kFloat).reshape({m, -1});
    at::Tensor rstd = sample.tensor("rstd").reshape({m, 1});

    if (sample.tensor("dbias").defined())
        expect_sum("dbias", dy);
    if (sample.tensor("dweight").defined())
        expect_sum("dweight",
                   take(x).reshape({m, -1}).mul(only_where(is_ordinary(rstd), rstd)).mul_(dy));
}

void expect_rms_norm_backward(Sample &sample)
{
    at::Tensor x = sample.tensor("x");

    if (!x.numel())
        return;
    expect_dx(sample, x);
    expect_column_sums(sample, x);
}

} // namespace shim::audit
