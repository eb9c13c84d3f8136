/* The hooks that a guard puts on its kernel's backward pass, which autograd runs without it. */
#pragma once

#include <c10/core/Device.h>
#include <c10/util/SmallVector.h>
#include <ovd_guard.h>
#include <torch/csrc/autograd/engine.h>

#include "python.h"

namespace shim::guard
{

/* Compiled autograd refuses a hook unless it overrides this. It then leaves the hook out. */
template <typename Base> struct UncompiledHook : Base {
    void compiled_args(torch::dynamo::autograd::CompiledNodeArgs &) const override
    {
    }
};

using Nodes = c10::SmallVector<torch::autograd::Node *, 16>;

/* Up to `most` of the autograd nodes behind `results` that are numbered `first` or later. */
Nodes nodes_of(std::initializer_list<PyObject *> results, uint64_t first, size_t most);

/* On a GPU, has libovd watch for a hang in the work that the lease's kernel has just queued. */
void follow(ovd_guard_lease *lease, c10::Device device);

/*
 * Has libovd watch the autograd nodes behind `result` that are numbered `first_node` or later. If
 * they `need_contiguous` gradients, any other is copied for them. `may_compile` is as for
 * ovd_guard_enter().
 */
void hook_backward(ovd_guard_lease *lease, c10::Device device, PyObject *result,
                   uint64_t first_node, bool need_contiguous, bool may_compile);

} // namespace shim::guard
