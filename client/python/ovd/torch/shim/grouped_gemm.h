/* What the hooks of aten's grouped products share. */
#pragma once

#include "call.h"

namespace shim::grouped_gemm
{

constexpr const char *PORTABLE = "grouped_gemm.portable";

enum class Order : uint8_t { REFUSED, BY_ROWS, BY_COLUMNS };

extern Tally tally;

/* So that a program does not come to depend on a hook, that takes only what aten would. */
Order aten_order(const at::Tensor &matrices);

/* Of a GPU's compute capability. */
int major_of(at::Device device);

/* Adds these inputs, and an output with aten's strides. That is undefined if ovd declines. */
at::Tensor offer_as_aten(Call &call, const at::Tensor &a, const at::Tensor &b, const Optional &offs,
                         at::ScalarType out_dtype, const char *unwanted);

} // namespace shim::grouped_gemm
