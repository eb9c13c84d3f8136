/* PyTorch's own grouped products: which calls they take, and how they give what ovd's op would. */
#pragma once

#include "call.h"

namespace shim::grouped_gemm
{

constexpr const char *PORTABLE = "grouped_gemm.portable";

/* aten takes only rows or columns that start on these boundaries, and pads its output to them. */
constexpr int64_t ATEN_ALIGN_BYTES = 16;

enum class Order : uint8_t { REFUSED, BY_ROWS, BY_COLUMNS };

Order aten_order(const at::Tensor &matrices);

/* Whether aten calls cuBLAS for each group, having read the offsets on the host. */
bool stock_loops_on_gpu(const at::Tensor &a);

/* Whether aten's kernel for row scaling takes these. It has rules for the offsets too. */
bool aten_takes_scaled(const at::Tensor &a, const at::Tensor &b, const at::Tensor &scale_a,
                       const at::Tensor &scale_b, const Optional &offs);

/* The override that aten beats on this call, if any. */
const char *unwanted(const at::Tensor &a, const at::Tensor &b, const Optional &offs, bool loops);

struct Product {
    const at::Tensor &a, &b;
    const Optional &offs, &scale_a, &scale_b;
    at::ScalarType out_dtype;
};

enum class Stock : uint8_t { NONE, KERNEL, LOOP };

/* How aten can compute a product whatever its offsets hold. The product may yet prove invalid. */
Stock stock_for(const Product &product);

/* For a valid product. The result is contiguous, and zero past the last offset. */
at::Tensor stock_product(const Product &product, Stock stock);

/* The same for form m or k, with offsets that are in order and in range. */
at::Tensor stock_experts_mm(const at::Tensor &a, const at::Tensor &b, const at::Tensor &offs);

} // namespace shim::grouped_gemm
