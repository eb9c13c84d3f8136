/* What the hooks of aten's norms share. */
#pragma once

#include "call.h"

namespace shim::rms_norm
{

/* y and rstd. */
using Outputs = std::tuple<at::Tensor, at::Tensor>;

/* Gives two undefined tensors, which Python sees as None, if the call is declined. */
Outputs offer(const at::Tensor &x, const Optional &weight, double eps, double weight_offset,
              bool round_before_weight, at::ScalarType out_dtype);

/* Counts a call that goes to aten without being offered. */
void count_unsupported();

} // namespace shim::rms_norm
