"""Shares each probe among the modules of a class that have the same settings and conditions."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ovd.torch._norms.plan import DTYPES, F32
from ovd.torch._norms.probe import Conditions, Verdict, probe
from ovd.torch._norms.refusal import CAPTURED, ROUNDING, WEIGHT_DTYPE
from ovd.torch._norms.settings import PLAIN_TENSORS, Settings

# A module whose settings change at every step must not pay for a probe at every step. No verdict is
# ever dropped, so that a recomputation finds that of its forward pass.
_MAX_PROBES = 32
_USUAL_RANK, _ANY_WIDTH = 3, 64

Found = tuple[Verdict, dict[str, Tensor]]


def _refused(reason: str) -> Found:
    return Verdict(Settings(), None, reason), {}


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Verdicts:
    def __init__(self, stock: type[nn.Module]) -> None:
        self._stock = stock
        self._known: dict[tuple[Any, ...], list[Verdict]] = {}

    def find(self, module: nn.Module, conditions: tuple[Any, ...]) -> Found:
        """
        The verdict and the tensors that its plan names. `conditions` has the fields of Conditions,
        which is too slow to make for each call.
        """
        for verdict in self._known.get(conditions, ()):
            tensors = verdict.settings.match(module)
            if tensors is not None:
                return verdict, tensors
        return self._probe(module, Conditions(*conditions))

    def _probe(self, module: nn.Module, conditions: Conditions) -> Found:
        if conditions.device.type not in ("cuda", "cpu"):
            return _refused(f"its input is on {conditions.device.type}")
        if conditions.dtype not in DTYPES:
            return _refused(f"its input is {conditions.dtype}")
        if not conditions.width:
            return _refused("its input's rows are empty")
        if _is_capturing(conditions.device):
            return _refused(CAPTURED)
        known = self._known.setdefault(conditions, [])
        if len(known) >= _MAX_PROBES:
            return _refused("its settings keep changing")
        verdict = probe(module, self._stock, conditions)
        known.append(verdict)
        tensors = verdict.settings.match(module)
        if tensors is None and verdict.plan:
            return _refused("its settings keep changing")
        return verdict, tensors or {}

    def first(self, module: nn.Module) -> tuple[str, bool]:
        """
        Before any call, the reason to leave the module, which is empty if there is none, and
        whether its code showed a sign of being an RMS norm.
        """
        has_squares = False
        for conditions in _likely_conditions(module):
            verdict = self.find(module, conditions)[0]
            has_squares |= verdict.has_squares
            # The job may yet cast the weight, and may never use autocast.
            if verdict.reason not in ("", WEIGHT_DTYPE, ROUNDING if conditions.autocast else ""):
                return verdict.reason, has_squares
        return "", has_squares


@functools.cache
def verdicts_of(stock: type) -> Verdicts:
    return Verdicts(stock)


def _width(module: nn.Module, weights: list[Tensor]) -> int:
    named = (vars(module).get(name) for name in ("normalized_shape", "dim", "hidden_size"))
    for sizes in (*(each.shape for each in weights), *named):
        size = sizes[-1] if isinstance(sizes, tuple | list) and sizes else sizes
        if isinstance(size, int) and size > 1:
            return size
    return _ANY_WIDTH


def _likely_conditions(module: nn.Module) -> Iterator[Conditions]:
    """In evaluation, in training and under autocast, on the module's device if it has data."""
    held = (*module._parameters.values(), *module._buffers.values())
    weights = [each for each in held if each is not None]
    device, dtype = torch.device("cpu"), F32
    if weights:
        first = weights[0]
        dtype = first.dtype if first.dtype in DTYPES else F32
        if type(first) in PLAIN_TENSORS and first.is_cuda and not _is_capturing(first.device):
            device = first.device
    usual = Conditions(device, dtype, _USUAL_RANK, _width(module, weights), False, False)
    yield usual
    yield usual._replace(training=True)
    low = torch.bfloat16
    yield usual._replace(
        training=True, autocast=(low, False) if device.type == "cuda" else (False, low)
    )
