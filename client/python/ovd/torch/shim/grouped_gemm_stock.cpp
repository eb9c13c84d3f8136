#include "grouped_gemm_stock.h"

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_grouped_mm_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>
#ifdef OVD_TORCH_CUDA
#include <ATen/ops/_grouped_mm_cuda_dispatch.h>
#include <ATen/ops/_scaled_grouped_mm_cuda_dispatch.h>
#endif

#include "streams.h"

namespace shim::grouped_gemm
{

/* From this much work in the mean group, aten's loop over cuBLAS beats grouped_gemm.portable. */
constexpr double LOOP_WINS_FROM_FLOP = 0x1p32;

/* The most that row_by_row may copy. */
constexpr int64_t ROW_COPY_MAX_BYTES = int64_t{1} << 30;

/* The limits of aten's kernels. The one for row scaling is Hopper's alone. */
constexpr int64_t KERNEL_MAX_GROUPS = 1023, SCALED_SIZE_GRAIN = 16;
constexpr int SCALED_MAJOR = 9;

Order aten_order(const at::Tensor &matrices)
{
    if ((matrices.dim() != 2 && matrices.dim() != 3) ||
        reinterpret_cast<uintptr_t>(matrices.const_data_ptr()) % ATEN_ALIGN_BYTES)
        return Order::REFUSED;

    int64_t rows = matrices.stride(-2), columns = matrices.stride(-1);
    bool by_columns = rows == 1 && columns >= std::max<int64_t>(1, matrices.size(-2));
    bool by_rows = columns == 1 && rows >= std::max<int64_t>(1, matrices.size(-1));
    if ((by_columns ? columns : rows) * matrices.element_size() % ATEN_ALIGN_BYTES)
        return Order::REFUSED;
    return by_columns ? Order::BY_COLUMNS : by_rows ? Order::BY_ROWS : Order::REFUSED;
}

/* aten has a single grouped kernel only for bf16 on sm_90 and sm_100. */
bool stock_loops_on_gpu(const at::Tensor &a)
{
    if (!a.is_cuda())
        return false;

    int major = a.scalar_type() == at::kBFloat16 ? streams::major_of(a.device()) : 0;
    return major != 9 && major != 10;
}

static int64_t count_groups(const at::Tensor &a, const Optional &offs)
{
    return is_given(offs) ? offs->numel() : a.size(0);
}

static bool takes_scaled(const at::Tensor &matrices, Order order, const at::Tensor &scale)
{
    return aten_order(matrices) == order && matrices.scalar_type() == at::kFloat8_e4m3fn &&
           matrices.numel() && matrices.size(-1) % SCALED_SIZE_GRAIN == 0 &&
           scale.dim() == matrices.dim() - 1 &&
           (scale.dim() == 1 ? scale.is_contiguous() : scale.stride(1) == 1);
}

bool aten_takes_scaled(const at::Tensor &a, const at::Tensor &b, const at::Tensor &scale_a,
                       const at::Tensor &scale_b, const Optional &offs)
{
    return takes_scaled(a, Order::BY_ROWS, scale_a) &&
           takes_scaled(b, Order::BY_COLUMNS, scale_b) &&
           count_groups(a, offs) <= KERNEL_MAX_GROUPS && a.is_cuda() &&
           streams::major_of(a.device()) == SCALED_MAJOR;
}

const char *unwanted(const at::Tensor &a, const at::Tensor &b, const Optional &offs, bool loops)
{
    double flop =
        2.0 * static_cast<double>(a.size(-2) * a.size(-1)) * static_cast<double>(b.size(-1));
    bool stock_is_fast = !is_given(offs) || !loops ||
                         flop >= LOOP_WINS_FROM_FLOP * static_cast<double>(offs->numel());
    return stock_is_fast ? PORTABLE : nullptr;
}

/* aten's kernels assert, or fault, on a group that does not start on a boundary. */
static bool are_groups_aligned(const at::Tensor &a, const at::Tensor &b)
{
    for (const at::Tensor &each : {a, b}) {
        if (each.dim() == 3 && each.stride(0) * each.element_size() % ATEN_ALIGN_BYTES)
            return false;
    }
    if (a.dim() == 3)
        return b.dim() == 3;
    return b.dim() == 3 ? aten_order(a) == Order::BY_ROWS
                        : aten_order(a) == Order::BY_COLUMNS && aten_order(b) == Order::BY_ROWS;
}

Stock stock_for(const Product &product)
{
    const auto &[a, b, offs, scale_a, scale_b, out_dtype] = product;

    if (aten_order(a) == Order::REFUSED || aten_order(b) == Order::REFUSED || !a.numel() ||
        !b.numel() || !count_groups(a, offs))
        return Stock::NONE;
    if (is_given(scale_a) && is_given(scale_b))
        return out_dtype == at::kBFloat16 && are_groups_aligned(a, b) &&
                       aten_takes_scaled(a, b, *scale_a, *scale_b, offs)
                   ? Stock::KERNEL
                   : Stock::NONE;
    if (out_dtype != a.scalar_type())
        return Stock::NONE;
    if (a.is_cuda() && !stock_loops_on_gpu(a) && are_groups_aligned(a, b) &&
        count_groups(a, offs) <= KERNEL_MAX_GROUPS)
        return Stock::KERNEL;
    return is_given(offs) && streams::is_captured(a.device()) ? Stock::NONE : Stock::LOOP;
}

/*
 * Zeroes `out` past the last offset along `dim`. Where it can, it fills 8 bytes at a time, for
 * speed.
 */
static at::Tensor zero_unused(const at::Tensor &out, int64_t dim, const at::Tensor &offs)
{
    at::Tensor unused = at::arange(out.size(dim), offs.options()).ge(offs.select(0, -1));
    bool is_wide = dim == 0 && out.size(1) * out.element_size() % sizeof(int64_t) == 0 &&
                   out.stride(0) == out.size(1);

    (is_wide ? out.view(at::kLong) : out).masked_fill_(unused.unsqueeze(1 - dim), 0);
    return out;
}

/* Calls aten's compiled kernels, and not a hook. The offsets must be ones that aten takes. */
static at::Tensor multiply(const Product &product, [[maybe_unused]] Stock stock)
{
    const auto &[a, b, offs, scale_a, scale_b, out_dtype] = product;

#ifdef OVD_TORCH_CUDA
    if (is_given(scale_a) && is_given(scale_b))
        return at::cuda::_scaled_grouped_mm(a, b, *scale_a, *scale_b, offs, std::nullopt,
                                            std::nullopt, out_dtype);
    if (stock == Stock::KERNEL)
        return at::cuda::_grouped_mm(a, b, offs);
#endif
    return at::compositeexplicitautograd::_grouped_mm(a, b, offs);
}

static at::Tensor multiply_and_fill(const Product &product, Stock stock)
{
    at::Tensor out = multiply(product, stock).contiguous();

    if (!is_given(product.offs) || product.a.dim() == product.b.dim())
        return out;
    return zero_unused(out, product.a.dim() - 2, *product.offs);
}

at::Tensor stock_product(const Product &product, Stock stock)
{
    const auto &[a, b, offs, scale_a, scale_b, out_dtype] = product;
    at::AutoDispatchBelowADInplaceOrView guard;
    int64_t divided = a.dim() == 3 ? b.size(-1) : a.size(b.dim() == 3 ? 0 : 1);
    Optional ordered;
    /* ovd's function multiplies f32 in f32, whatever the job has allowed aten. */
    at::NoTF32Guard no_tf32;

    if (is_given(offs))
        ordered = std::get<0>(offs->clamp(0, std::min<int64_t>(divided, INT32_MAX)).cummax(0));
    return multiply_and_fill({a, b, ordered, scale_a, scale_b, out_dtype}, stock);
}

/*
 * Computes form m as a bmm, with a copy of its group's matrix for each row. Rows past the last
 * offset are not zeroed.
 */
static at::Tensor row_by_row(const at::Tensor &a, const at::Tensor &b, const at::Tensor &offs)
{
    at::Tensor groups = at::searchsorted(offs, at::arange(a.size(0), offs.options()), false, true)
                            .clamp_max_(b.size(0) - 1);
    at::Tensor matrices =
        b.stride(-1) == 1 ? b.index_select(0, groups) : b.mT().index_select(0, groups).mT();
    at::Tensor out = at::empty({a.size(0), b.size(-1)}, a.options());
    at::Tensor rows = out.unsqueeze(1);

    /* Autocast does not apply to the variant with an output. */
    at::bmm_out(rows, a.unsqueeze(1), matrices);
    return out;
}

at::Tensor stock_experts_mm(const at::Tensor &a, const at::Tensor &b, const at::Tensor &offs)
{
    at::AutoDispatchBelowADInplaceOrView guard;
    bool loops = stock_loops_on_gpu(a);

    /* In decoding most groups are empty, and aten's loop would spend its time on those. */
    if (loops && b.dim() == 3 && a.size(0) <= b.size(0) &&
        a.numel() * b.size(-1) * b.element_size() <= ROW_COPY_MAX_BYTES) {
        try {
            return zero_unused(row_by_row(a, b, offs), 0, offs);
        } catch (const c10::OutOfMemoryError &) {
            /* The loop needs no copy. */
        }
    }
    return multiply_and_fill({a, b, offs, std::nullopt, std::nullopt, a.scalar_type()},
                             a.is_cuda() && !loops ? Stock::KERNEL : Stock::LOOP);
}

} // namespace shim::grouped_gemm
