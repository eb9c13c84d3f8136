/* What the hooks of aten's grouped products share. */
#pragma once

#include "grouped_gemm_stock.h"

namespace shim::grouped_gemm
{

extern Tally tally;

/*
 * Adds these inputs and an output with aten's strides, and offers the call. Returns the output,
 * which is an undefined tensor if ovd declines.
 */
at::Tensor offer_as_aten(Call &call, const at::Tensor &a, const at::Tensor &b, const Optional &offs,
                         at::ScalarType out_dtype, const char *unwanted);

} // namespace shim::grouped_gemm
