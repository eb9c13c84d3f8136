/*
 * PyTorch's own ("stock") grouped products: which calls they accept, and how to make them give the
 * same result as ovd's op.
 */
#pragma once

#include "call.h"

namespace shim::grouped_gemm
{

constexpr const char *PORTABLE = "grouped_gemm.portable";

/* aten takes only rows or columns that start on these boundaries, and pads its output to them. */
constexpr int64_t ATEN_ALIGN_BYTES = 16;

enum class Order : uint8_t { REFUSED, BY_ROWS, BY_COLUMNS };

/* Whether aten sees the matrices as row-major or column-major, or refuses their layout. */
Order aten_order(const at::Tensor &matrices);

/* Whether aten calls cuBLAS for each group, having read the offsets on the host. */
bool stock_loops_on_gpu(const at::Tensor &a);

/* Whether aten's kernel for row scaling accepts these. The offsets' values are not checked. */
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

/*
 * How aten can compute the product, for any values of the offsets: not at all, with its one kernel,
 * or with a loop over the groups. This does not check that the product is valid.
 */
Stock stock_for(const Product &product);

/* Computes a valid product with aten. The result is contiguous, and zero past the last offset. */
at::Tensor stock_product(const Product &product, Stock stock);

/* As stock_product, for form m or k with offsets that are in order and in range. */
at::Tensor stock_experts_mm(const at::Tensor &a, const at::Tensor &b, const at::Tensor &offs);

} // namespace shim::grouped_gemm
