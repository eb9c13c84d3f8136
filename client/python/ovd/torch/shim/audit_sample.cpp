#include "audit_sample.h"

#include <ATen/core/List.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include <chrono>
#include <cmath>
#include <limits>

namespace shim::audit
{

/* Looking for extreme rows takes memory for each row, so only this many are searched. */
constexpr int64_t MAX_SEARCHED_ROWS = 1 << 20;

constexpr double LARGEST_F16 = 65504;

static at::ScalarType scalar_type_of(ovd_dtype dtype)
{
    switch (dtype) {
    case OVD_F16:
        return at::kHalf;
    case OVD_BF16:
        return at::kBFloat16;
    case OVD_I32:
        return at::kInt;
    case OVD_E4M3:
        return at::kFloat8_e4m3fn;
    default:
        return at::kFloat;
    }
}

double epsilon_of(at::ScalarType dtype)
{
    return dtype == at::kBFloat16 ? 0x1p-7 : dtype == at::kHalf ? 0x1p-10 : 0x1p-23;
}

double underflow_of(at::ScalarType dtype)
{
    return dtype == at::kHalf ? 0x1p-23 : TINY_VALUE;
}

/* Enough for 4,096 terms that round the same way, and for tensor cores, which truncate. */
double sum_error(int64_t terms)
{
    return 3e-4 + static_cast<double>(terms) * 0x1p-26;
}

at::Tensor only_where(const at::Tensor &is_judged, const at::Tensor &bound)
{
    return bound.where(is_judged, std::numeric_limits<float>::infinity());
}

Sample::Sample(at::Device device, at::ArrayRef<ovd_view> views, at::ArrayRef<ovd_scalar> scalars)
    : device_(device), views_(views), scalars_(scalars),
      random_(static_cast<uint32_t>(std::chrono::steady_clock::now().time_since_epoch().count()))
{
}

at::Tensor Sample::tensor(std::string_view name) const
{
    for (const ovd_view &view : views_) {
        if (view.name != name)
            continue;

        auto rank = static_cast<size_t>(view.rank);
        at::TensorMaker maker = at::for_blob(view.data, {view.sizes, rank});
        if (view.strides)
            maker.strides(at::IntArrayRef(view.strides, rank));
        return maker.options(at::TensorOptions(device_).dtype(scalar_type_of(view.dtype)))
            .target_device(device_)
            .make_tensor();
    }
    return {};
}

double Sample::scalar(std::string_view name, double otherwise) const
{
    for (const ovd_scalar &each : scalars_) {
        if (each.name == name)
            return each.value;
    }
    return otherwise;
}

int64_t Sample::count_for(int64_t length) const
{
    if (!length || length > MAX_ROW_VALUES)
        return 0;
    return std::max<int64_t>(1,
                             (device_.is_cuda() ? GPU_SAMPLE_VALUES : HOST_SAMPLE_VALUES) / length);
}

int64_t Sample::pick(int64_t size)
{
    constexpr unsigned ONE_IN = 16;
    auto choice = random_() % ONE_IN;

    if (choice < 2)
        return choice ? size - 1 : 0;
    return std::uniform_int_distribution<int64_t>(0, size - 1)(random_);
}

at::Tensor Sample::upload(at::IntArrayRef indices) const
{
    at::Tensor host = at::empty({static_cast<int64_t>(indices.size())},
                                at::TensorOptions(at::kLong).pinned_memory(device_.is_cuda()));

    std::copy(indices.begin(), indices.end(), host.mutable_data_ptr<int64_t>());
    return host.to(device_, at::kLong, true);
}

/* The numbers of the two rows whose largest magnitudes are the greatest and the least. */
static at::Tensor extreme_rows(const at::Tensor &x)
{
    at::Tensor sizes = x.amax(-1).maximum(x.amin(-1).neg()).nan_to_num(1, 1);

    return at::stack({sizes.argmax(), sizes.argmin()});
}

Sample::Take Sample::pick_rows(const at::Tensor &x, int64_t count)
{
    constexpr int64_t MAX_PICKED_ROWS = 1024;
    int64_t total = x.numel() / x.size(-1);
    std::vector<int64_t> numbers(static_cast<size_t>(std::min({count, total, MAX_PICKED_ROWS})));
    bool is_all = static_cast<int64_t>(numbers.size()) == total;

    for (size_t i = 0; i < numbers.size(); i++)
        numbers[i] = is_all ? static_cast<int64_t>(i) : pick(total);

    at::Tensor rows = upload(numbers);
    if (!is_all && count > 2 && total <= MAX_SEARCHED_ROWS)
        rows = at::cat({rows, extreme_rows(x)});

    std::vector<std::optional<at::Tensor>> indices(static_cast<size_t>(x.dim() - 1));
    for (int64_t dim = x.dim() - 2; dim > 0; dim--) {
        indices[static_cast<size_t>(dim)] = rows.remainder(x.size(dim));
        rows = rows.floor_divide(x.size(dim));
    }
    if (indices.empty())
        return [](const at::Tensor &tensor) { return tensor.reshape({1, -1}).clone(); };
    indices[0] = rows;
    return [list = c10::List<std::optional<at::Tensor>>(indices),
            picked = rows.numel()](const at::Tensor &tensor) {
        return tensor.index(list).reshape({picked, -1});
    };
}

void Sample::expect(std::string_view output, Take take, const at::Tensor &value,
                    const at::Tensor &bound)
{
    at::Tensor whole = tensor(output);

    if (whole.defined())
        expected_.push_back({whole, std::move(take), value, bound});
}

at::Tensor Sample::any_wrong() const
{
    at::Tensor any;

    for (const Expected &each : expected_) {
        at::ScalarType dtype = each.output.scalar_type();
        double largest = dtype == at::kHalf ? LARGEST_F16 : HUGE_VALUE;
        at::Tensor size = each.value.abs();
        at::Tensor bound = each.bound.add(size, epsilon_of(dtype)).add_(underflow_of(dtype));
        /* Both comparisons are false for NaN. */
        at::Tensor is_judged = size.add_(bound).lt(largest);
        at::Tensor is_near = each.value.sub(each.take(each.output)).abs_().le(bound);
        at::Tensor wrong = is_judged.gt(is_near).any();

        any = any.defined() ? any.logical_or(wrong) : wrong;
    }
    return any;
}

} // namespace shim::audit
