"""Compares ovd's experts with a module's own code and with transformers' default, on a stand-in."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from ovd.torch._experts.confinement import RefusedError, gradients, run_confined
from ovd.torch._experts.layer import compute, projections
from ovd.torch._experts.stand_in import Reads, StandIns

Forward = Callable[..., Tensor]

_TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 5e-2, torch.float16: 1e-2}
# Cases without `every_expert` use at most this many, as a module's own code loops over them.
_FEW_EXPERTS = 3


class _Case(NamedTuple):
    training: bool
    magnitude: float = 1.0
    tokens: int = 12
    top_k: int = 2
    dtype: torch.dtype = torch.float32
    with_gradients: bool = True
    every_expert: bool = False
    # Some slots are another rank's.
    with_sentinels: bool = False


_CASES = (
    # The large inputs reach any clamp or soft cap, and the small ones show an epsilon.
    *(_Case(training, size) for training in (True, False) for size in (1.0, 1e-3, 30.0, 1e7)),
    _Case(True, every_expert=True, top_k=3),
    # Enough tokens for one expert to exceed a capacity.
    _Case(True, tokens=600, top_k=1),
    _Case(False, tokens=1, with_gradients=False),
    _Case(False, dtype=torch.bfloat16, with_gradients=False),
    _Case(False, dtype=torch.float16, with_gradients=False),
    _Case(True, with_sentinels=True),
)


class Verdict(NamedTuple):
    # Why ovd must not compute the module, if it must not.
    reason: str | None
    # Whether transformers' grouped implementation was shown to agree with the module's own code.
    default_agrees: bool
    # The settings that the verdict depends on.
    reads: Reads


def _tables(forward: Any) -> list[Any]:
    held = inspect.getclosurevars(forward).nonlocals if inspect.isfunction(forward) else {}
    return [each for each in held.values() if isinstance(each, moe.ExpertsInterface)]


def dispatchers(kind: type) -> list[Any]:
    """The forward methods of a class and of its bases that look an implementation up by name."""
    methods = (vars(base).get("forward") for base in kind.__mro__)
    found = (inspect.unwrap(each, stop=lambda f: bool(_tables(f))) for each in methods if each)
    return [each for each in found if _tables(each)]


def has_own_table(kind: type, name: str) -> bool:
    """Whether the class looks implementations up in a table that lacks this one."""
    return any(name not in table for each in dispatchers(kind) for table in _tables(each))


def _ours(module: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return compute(module, x, index, weights, *projections(module))


def _inputs(stand_ins: StandIns, case: _Case) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """
    Returns x, index, weights and dy. The weights have both signs and many sizes, and do not sum to
    1.
    """
    count = stand_ins.experts
    used = count if case.every_expert else min(count, _FEW_EXPERTS)
    tokens, top_k = max(case.tokens, used * case.every_expert), min(case.top_k, used)
    index = stand_ins.sample(tokens, used).topk(top_k).indices
    if case.every_expert:
        index = (torch.arange(tokens)[:, None] + torch.arange(top_k)) % count
    if case.with_sentinels:
        index[::2, 0] = count
    weights = stand_ins.sample(tokens, top_k) * 2
    weights[1::4] *= 1e-4 if case.dtype == torch.float32 else 0.1
    x, dy = stand_ins.sample(2, tokens, stand_ins.width)
    return (x * case.magnitude).to(case.dtype), index, weights.to(case.dtype), dy.to(case.dtype)


def _run(forward: Forward, module: nn.Module, case: _Case, *inputs: Tensor) -> list[Tensor]:
    """Returns the output, followed by any gradients."""
    x, index, weights, dy = (each.clone() for each in inputs)
    with torch.set_grad_enabled(case.with_gradients):
        out = forward(module, x.requires_grad_(), index, weights.requires_grad_())
    if not case.with_gradients:
        return [out]
    return [out.detach(), *gradients(out, dy, [x, weights, *module.parameters()])]


def _near(got: Tensor, wanted: Tensor, by_rows: bool) -> bool:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    dim = -1 if by_rows else None
    error, size = (got.double() - wanted.double()).norm(dim=dim), wanted.double().norm(dim=dim)
    return bool((error <= _TOLERANCE[got.dtype] * size).all())


def _difference(got: list[Tensor], wanted: list[Tensor]) -> str | None:
    # Compare token by token, or those with large weights would hide the others.
    if not _near(got[0], wanted[0], by_rows=got[0].dtype == torch.float32):
        return "results"
    same = all(_near(*pair, by_rows=False) for pair in zip(got[1:], wanted[1:], strict=True))
    return None if same else "gradients"


def _compare(stand_ins: StandIns, own: Forward) -> Verdict:
    grouped = moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"]
    modules = {dtype: stand_ins.build(dtype) for dtype in _TOLERANCE}
    ours_differ = default_differs = None
    for case in _CASES:
        given = (modules[case.dtype].train(case.training), case, *_inputs(stand_ins, case))
        if case.with_sentinels:
            # If the own code raises on such slots, it gives them no meaning that ovd could differ
            # from.
            with contextlib.suppress(RuntimeError, IndexError):
                ours_differ = ours_differ or _difference(_run(_ours, *given), _run(own, *given))
            continue
        wanted = _run(own, *given)
        ours_differ = ours_differ or _difference(_run(_ours, *given), wanted)
        default_differs = default_differs or _difference(_run(grouped, *given), wanted)
        if ours_differ and default_differs:
            break
    reason = None
    if ours_differ:
        reason = f"its own code gives other {ours_differ} than ovd's"
    elif default_differs:
        reason = f"transformers' grouped_mm gives other {default_differs} than ovd's"
    return Verdict(reason, not default_differs, stand_ins.reads)


def _compare_at_any_size(module: nn.Module, reads: Reads, own: Forward) -> Verdict:
    # First try with the settings unchanged, since one that equals a width may also select a
    # behaviour. Shrink them with the widths only if the code fails.
    with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
        return _compare(StandIns(module, reads, resize_settings=False), own)
    return _compare(StandIns(module, reads, resize_settings=True), own)


def _probe(module: nn.Module, reads: Reads) -> Verdict:
    kind = type(module)
    own = next(iter(dispatchers(kind)), None)
    if own is None:
        raise RefusedError("its forward takes no experts implementation")
    verdict = _compare_at_any_size(module, reads, own)
    if inspect.unwrap(kind.forward) is not inspect.unwrap(own):
        return verdict._replace(reason=verdict.reason or "a subclass has replaced its forward")
    return verdict


def unchecked(error: Exception, reads: Reads) -> Verdict:
    reason = f"its code could not be checked ({type(error).__name__}: {error})"
    return Verdict(str(error) if isinstance(error, RefusedError) else reason, False, reads)


def probe(module: nn.Module) -> Verdict:
    """Probes the module. It reads none of the module's tensor data, and never raises."""
    reads = Reads({}, {})
    try:
        return run_confined(lambda: _probe(module, reads))
    except Exception as error:
        return unchecked(error, reads)
