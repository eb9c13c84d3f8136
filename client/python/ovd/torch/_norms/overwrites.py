"""
Keeps `x += layer(norm(x))` working. A stock norm saves an f32 copy of a 16-bit x for its backward
pass, or does not save an x that needs no gradient, so the job may go on to overwrite x. ovd saves x
itself. The same holds for a weight that is cast or offset. So a module saves copies, until a
backward pass has shown that both are left alone.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

# A copy keeps the gaps between rows, if that takes no more than this many times the memory.
_MAX_SPREAD = 8
# By the module's id, since a module may define equality. True is never undone.
_is_overwritten: dict[int, bool] = {}
# The same, for the input of a module's latest call that may be recomputed.
_latest_inputs: dict[int, Callable[[], bool]] = {}


def _forget(key: int) -> None:
    _is_overwritten.pop(key, None)
    _latest_inputs.pop(key, None)


def _change_detector(x: Tensor) -> Callable[[], bool]:
    # This shares x's version counter, but does not keep its memory.
    witness = x.detach()
    witness.data = x.new_empty(0)
    version = witness._version
    return lambda: witness._version != version


def _note(module: nn.Module, is_overwritten: bool) -> None:
    key = id(module)
    if key not in _is_overwritten:
        weakref.finalize(module, _forget, key)
    _is_overwritten[key] = _is_overwritten.get(key, False) or is_overwritten


def needs_copies(module: nn.Module) -> bool:
    return _is_overwritten.get(id(module), True)


def copy_of(x: Tensor) -> Tensor:
    # With x's strides, the call has the shape class that it will have once there is no copy.
    span = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    if x.numel() <= span < _MAX_SPREAD * x.numel():
        return x.new_empty_strided(x.shape, x.stride()).copy_(x)
    return x.clone()


def watch(module: nn.Module, inputs: list[Tensor], y: Tensor) -> None:
    """Finds out, once y's gradient is computed, whether an input has changed since now."""
    if _is_overwritten.get(id(module)) or y.grad_fn is None:
        return
    detectors = [_change_detector(each) for each in inputs if not each.is_inference()]
    reference = weakref.ref(module)

    def check(_: object) -> None:
        # Compiled autograd cannot trace this. The module then goes on saving copies.
        if not torch.compiler.is_compiling() and (alive := reference()) is not None:
            _note(alive, any(has_changed() for has_changed in detectors))

    y.grad_fn.register_prehook(check)


def watch_for_recomputation(module: nn.Module, x: Tensor) -> None:
    """
    A checkpoint turns off autograd's own check, so an overwritten x would give wrong gradients. But
    its forward pass shows what its recomputation will do, in time for that to save a copy.
    """
    key = id(module)
    if needs_copies(module) or x.is_inference():
        return
    if key in _latest_inputs and _latest_inputs.pop(key)():
        _is_overwritten[key] = True
    elif torch._C._current_graph_task_id() < 0:
        _latest_inputs[key] = _change_detector(x)
