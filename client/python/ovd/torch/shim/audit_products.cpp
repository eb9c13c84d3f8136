/*
 * What an audit expects of grouped_gemm and prenorm_gemm. Each sampled element is summed from its
 * own terms, since aten's matrix products would take cuBLAS's workspace and obey the job's settings
 * for precision. The groups' bounds are read only on the device.
 */
#include "audit_sample.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

namespace shim::audit
{

constexpr int64_t MAX_ELEMENTS = 2048, SCALE_BLOCK = 128;

/* The most that a sum can lose in FP8 tensor cores, and from operands cut to TF32. */
constexpr double FP8_ERROR = 0x1p-6, TF32_ERROR = 0x1p-9;

/* With a larger scale, a right kernel may overflow before it applies the other. */
constexpr double HUGE_SCALE = 1e15;

/* A large call can afford a larger sample, in time and in memory. */
static int64_t count_elements(const Sample &sample, const at::Tensor &a, const at::Tensor &b,
                              int64_t k)
{
    constexpr int64_t VALUES_PER_SAMPLED = 256, MAX_GROWTH = 8;
    int64_t least = sample.count_for(k);

    if (!least)
        return 0;
    return std::min(
        std::clamp((a.numel() + b.numel()) / VALUES_PER_SAMPLED / k, least, MAX_GROWTH * least),
        MAX_ELEMENTS);
}

/* Random indices below each of the sizes: a row of `count` for each size. */
static at::Tensor pick_indices(Sample &sample, at::IntArrayRef sizes, int64_t count)
{
    std::vector<int64_t> indices;

    for (int64_t size : sizes) {
        for (int64_t i = 0; i < count; i++)
            indices.push_back(sample.pick(size));
    }
    return sample.upload(indices).view({-1, count});
}

/* tensor[group, index] if it has a dimension for groups, else tensor[index], as a copy in f32. */
static at::Tensor gather(const at::Tensor &tensor, bool has_groups, const at::Tensor &group,
                         const at::Tensor &index)
{
    /* Not every release of aten can index FP8. */
    at::Tensor plain = tensor.element_size() == 1 ? tensor.view(at::kByte) : tensor;
    c10::List<std::optional<at::Tensor>> indices;

    if (has_groups)
        indices.push_back(group);
    indices.push_back(index);
    return plain.index(indices).view(tensor.scalar_type()).to(at::kFloat);
}

namespace
{

/* The sampled elements of a grouped_gemm. Each index tensor has an entry for each element. */
class GroupedElements
{
  public:
    GroupedElements(Sample &sample, int64_t groups, int64_t count)
        : sample_(sample), a_(sample.tensor("a")), b_(sample.tensor("b")), groups_(groups),
          k_(a_.size(-1)), divides_k_(a_.dim() == 2 && b_.dim() == 2)
    {
        at::Tensor picked = pick_indices(sample, {groups, a_.size(-2), b_.size(-1)}, count);
        at::Tensor scale_a = sample.tensor("scale_a");

        group_ = picked[0];
        row_ = picked[1];
        column_ = picked[2];
        has_blocks_ = scale_a.defined() && scale_a.dim() == a_.dim();
        if (at::Tensor offs = sample.tensor("offs"); offs.defined())
            apply_offsets(offs);
        if (at::Tensor counts = sample.tensor("counts"); counts.defined())
            apply_counts(counts);
    }

    /* The k terms of each element, with zeros for those that are outside its group. */
    at::Tensor terms() const
    {
        at::Tensor terms = gather(a_, a_.dim() == 3, group_, row_)
                               .mul_(gather(b_.mT(), b_.dim() == 3, group_, column_));

        if (sample_.tensor("scale_a").defined())
            terms.mul_(has_blocks_ ? block_scales() : row_scales());
        return is_outside_.defined() ? terms.masked_fill_(is_outside_, 0) : terms;
    }

    /* In form `masked`, whether each element must stay as it is. */
    at::Tensor is_past_count() const
    {
        return is_outside_.squeeze(1);
    }

    Sample::Take take() const
    {
        return [group = group_, row = row_, column = column_](const at::Tensor &out) {
            using Indices = c10::List<std::optional<at::Tensor>>;

            return out.index(out.dim() == 3 ? Indices({group, row, column})
                                            : Indices({row, column}));
        };
    }

  private:
    void apply_offsets(const at::Tensor &offs)
    {
        int64_t size = divides_k_ ? k_ : a_.dim() == 2 ? a_.size(0) : b_.size(1);
        at::Tensor ends = std::get<0>(offs.to(at::kLong).contiguous().clamp_(0, size).cummax(0));

        if (divides_k_ && has_blocks_)
            ends.sub_(ends.remainder(SCALE_BLOCK));
        if (divides_k_) {
            at::Tensor owners = at::searchsorted(ends, at::arange(k_, ends.options()), false, true);

            is_outside_ = owners.ne(group_.unsqueeze(1));
            return;
        }
        group_ = at::searchsorted(ends, a_.dim() == 2 ? row_ : column_, false, true);
        is_outside_ = group_.eq(groups_).unsqueeze(1);
        group_.clamp_max_(groups_ - 1);
    }

    /* A group often has few valid rows, so most of the elements are moved into those. */
    void apply_counts(const at::Tensor &counts)
    {
        at::Tensor count = counts.index_select(0, group_).to(at::kLong);
        int64_t moved = row_.numel() - row_.numel() / 4;

        row_.narrow(0, 0, moved).remainder_(count.narrow(0, 0, moved).clamp_min(1));
        is_outside_ = row_.ge(count).unsqueeze(1);
    }

    static at::Tensor product_of(const at::Tensor &scale_a, const at::Tensor &scale_b)
    {
        return only_where(scale_a.abs().maximum(scale_b.abs()).lt(HUGE_SCALE),
                          scale_a.mul(scale_b));
    }

    at::Tensor row_scales() const
    {
        at::Tensor scale_a = sample_.tensor("scale_a"), scale_b = sample_.tensor("scale_b");

        if (divides_k_) {
            scale_a = scale_a.view({groups_, -1});
            scale_b = scale_b.view({groups_, -1});
        }
        return product_of(gather(scale_a, scale_a.dim() == 2, group_, row_),
                          gather(scale_b, scale_b.dim() == 2, group_, column_))
            .unsqueeze(1);
    }

    at::Tensor block_scales() const
    {
        at::Tensor scale_a = sample_.tensor("scale_a"), scale_b = sample_.tensor("scale_b");
        at::Tensor block = divides_k_ ? column_ : column_.floor_divide(SCALE_BLOCK);
        at::Tensor scales = product_of(gather(scale_a, scale_a.dim() == 3, group_, row_),
                                       gather(scale_b.mT(), scale_b.dim() == 3, group_, block));
        /* In form k, the terms after the last whole block have no scale, and are in no group. */
        at::Tensor blocks =
            at::arange(k_, row_.options()).floor_divide(SCALE_BLOCK).clamp_max_(scales.size(1) - 1);

        return scales.index_select(1, blocks);
    }

    Sample &sample_;
    at::Tensor a_, b_;
    int64_t groups_, k_;
    bool divides_k_, has_blocks_;
    at::Tensor group_, row_, column_;
    at::Tensor is_outside_; /* for each element or each term; undefined in form `batched` */
};

} // namespace

/* What the sum of each row of `terms` may be off by. It overwrites them. */
static at::Tensor bound_of_sum(at::Tensor &terms, double operand_error)
{
    at::Tensor size = terms.abs_().sum(-1);

    return only_where(size.lt(HUGE_VALUE), size.mul(sum_error(terms.size(-1)) + operand_error));
}

void expect_grouped_gemm(Sample &sample)
{
    at::Tensor a = sample.tensor("a"), b = sample.tensor("b"), out = sample.tensor("out");
    at::Tensor offs = sample.tensor("offs"), scale_a = sample.tensor("scale_a");
    int64_t groups = offs.defined() ? offs.numel() : a.size(0);
    int64_t count = count_elements(sample, a, b, a.size(-1));

    if (!count || !groups || !out.numel() || (scale_a.defined() && !scale_a.numel()))
        return;

    GroupedElements elements(sample, groups, count);
    Sample::Take take = elements.take();
    at::Tensor terms = elements.terms(), value = terms.sum(-1);
    at::Tensor bound = bound_of_sum(terms, scale_a.defined() ? FP8_ERROR : 0);

    if (sample.scalar("accumulate") != 0) {
        at::Tensor before = take(out);

        value.add_(before);
        bound.add_(before.abs(), sum_error(a.size(-1)));
    } else if (sample.tensor("counts").defined()) {
        value = take(out).to(at::kFloat).where(elements.is_past_count(), value);
    }
    sample.expect("out", take, value, bound);
}

void expect_prenorm_gemm(Sample &sample)
{
    at::Tensor a = sample.tensor("a"), b = sample.tensor("b");
    int64_t count = a.numel() ? count_elements(sample, a, b, a.size(1)) : 0;

    if (!count)
        return;

    Sample::Take take = sample.pick_rows(a, count);
    at::Tensor rows = take(a).to(at::kFloat), squares = rows.square().sum(-1, true);

    sample.expect("sqr_sum", take, squares, squares.mul(sum_error(a.size(1))));
    if (!b.numel())
        return;

    at::Tensor columns = pick_indices(sample, {b.size(0)}, rows.size(0))[0];
    at::Tensor terms = rows.mul_(b.index_select(0, columns)), value = terms.sum(-1);
    sample.expect(
        "out",
        [=](const at::Tensor &out) { return take(out).gather(1, columns.unsqueeze(1)).squeeze(1); },
        value, bound_of_sum(terms, TF32_ERROR));
}

} // namespace shim::audit
