"""Establishes what a norm module computes, by comparing its own code with each known formula."""

import inspect
import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

# Enough elements that two ways of rounding cannot agree on them all.
_PROBE_ELEMENTS = 2048
_PROBE_DTYPES = (torch.bfloat16, torch.float32)
_EPS_NAMES = ("variance_epsilon", "eps")


class Formula(NamedTuple):
    eps_name: str
    weighted: bool
    weight_offset: float
    # If set, the output's dtype is the promotion of x's and the weight's. Otherwise it is x's.
    round_before_weight: bool

    def evaluate(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        y = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
        if not self.weighted:
            return y.to(x.dtype)
        if self.round_before_weight:
            return y.to(x.dtype) * weight
        return (y * (weight.float() + self.weight_offset)).to(x.dtype)


def _candidates(module: nn.Module) -> list[Formula]:
    names = [name for name in _EPS_NAMES if isinstance(vars(module).get(name), float)]
    if "weight" in module._parameters:
        kinds = [(True, 0.0, True), (True, 1.0, False), (True, 0.0, False)]
    else:
        kinds = [(False, 0.0, False)]
    return [Formula(name, *kind) for name in names for kind in kinds]


def _settings(module: nn.Module) -> dict[str, object]:
    plain = bool | int | float | str | None
    return {name: value for name, value in vars(module).items() if isinstance(value, plain)}


def _width(module: nn.Module) -> int:
    """The width to probe at. If the weight is absent or sharded away, any will do."""
    weight = module._parameters.get("weight")
    return (0 if weight is None else weight.numel()) or 64


def _reproduces(formula: Formula, module: nn.Module) -> bool:
    """
    Whether the formula gives the same bits as the class's code. That runs on a stand-in, as the
    module itself may be on a GPU or hold no data.
    """
    stand_in = object.__new__(type(module))
    nn.Module.__init__(stand_in)
    vars(stand_in).update(_settings(module))
    eps, width = getattr(module, formula.eps_name), _width(module)
    generator = torch.Generator().manual_seed(0)

    def sample(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    # The second half of x is made so small that eps affects the result.
    x, weight = sample(2, 1 + _PROBE_ELEMENTS // width, width), sample(width)
    x[1] *= abs(eps) ** 0.5
    for x_dtype, weight_dtype in itertools.product(_PROBE_DTYPES, repeat=2):
        if formula.weighted:
            vars(stand_in)["weight"] = weight.to(weight_dtype)
        own = stand_in.forward(x.to(x_dtype))
        expected = formula.evaluate(x.to(x_dtype), weight.to(weight_dtype), eps)
        if own.dtype != expected.dtype or not torch.equal(own, expected):
            return False
    return True


def _probe(module: nn.Module) -> Formula | str:
    if len(inspect.signature(type(module).forward).parameters) != 2:
        return "it takes a gate or another second input"
    try:
        found = next((each for each in _candidates(module) if _reproduces(each, module)), None)
    except Exception as error:
        return f"its code could not be checked ({type(error).__name__}: {error})"
    return found or "its results match no formula that ovd has"


class Prober:
    """Finds modules' formulas, with one probe for all that have the same class and settings."""

    def __init__(self) -> None:
        self._known: dict[object, Formula | str] = {}

    def formula(self, module: nn.Module) -> Formula | str:
        """The formula that gives the module's own bits, or why there is none."""
        if module._modules or module._buffers or module._parameters.keys() - {"weight"}:
            return "it holds more than a weight"
        key = (type(module), _width(module), *module._parameters, *_settings(module).items())
        if key not in self._known:
            self._known[key] = _probe(module)
        return self._known[key]
