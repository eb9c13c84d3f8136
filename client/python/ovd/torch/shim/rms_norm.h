/* What the norm's ops, their gradients and the hooks of aten's norms share. */
#pragma once

#include "call.h"

namespace shim::rms_norm
{

/* y and rstd. */
using Outputs = std::tuple<at::Tensor, at::Tensor>;

/* Gives two undefined tensors, which Python sees as None, if the call is declined. */
Outputs offer(const at::Tensor &x, const Optional &weight, double eps, double weight_offset,
              bool round_before_weight, at::ScalarType out_dtype);

/* Adds a call that has given `outputs` to the autograd graph, and returns its y. */
at::Tensor record(const at::Tensor &x, const Optional &weight, const Optional &bias, double eps,
                  double weight_offset, const Outputs &outputs);

/* Counts a call that goes to aten without being offered. */
void count_unsupported();

} // namespace shim::rms_norm
