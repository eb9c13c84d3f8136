/*
 * What the ops' autograd kernels share. They are C++ because a Python autograd.Function would
 * double the host's time for a call. torch.compile traces them, so they use only ops and symbolic
 * sizes.
 *
 * Each runs its op first, and then gives the results to a Function that only adds them to the
 * graph. Inside a Function, the call would count as one that may be recomputed: see steps.cpp.
 */
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/overloaded.h>
#include <torch/csrc/autograd/custom_function.h>

#include "call.h"

namespace shim
{

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/* `Signature` is the op's, and `name` is qualified. */
template <typename Signature> c10::TypedOperatorHandle<Signature> find_op(const char *name)
{
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

template <typename Op, typename... Args>
auto run_below_autograd(const Op &op, c10::DispatchKeySet keys, const Args &...args)
{
    at::AutoDispatchBelowADInplaceOrView guard;

    return op.redispatch(keys & c10::after_ADInplaceOrView_keyset, args...);
}

inline Optional if_defined(const at::Tensor &tensor)
{
    return tensor.defined() ? Optional(tensor) : std::nullopt;
}

/* Whether autograd must record a call with these tensors. */
template <typename... Tensors> bool records(const Tensors &...tensors)
{
    auto learns =
        c10::overloaded([](const at::Tensor &each) { return each.requires_grad(); },
                        [](const Optional &each) { return each && each->requires_grad(); });

    return (learns(tensors) || ...) && c10::GradMode::is_enabled();
}

} // namespace shim
