"""Follows the tensor ops of a module's code, and stops it at the first that no RMS norm needs."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ovd.torch._norms import algebra
from ovd.torch._norms.algebra import Input, Normalised, Squares, Statistic, Term
from ovd.torch._norms.plan import DTYPES, F32, Operand, Step
from ovd.torch._norms.refusal import NO_FORMULA, OTHER_DIMENSIONS, WRITES, Refusal

# What a verdict's conditions fix, and so the code may read.
_FIXED = {"dtype", "device", "is_cuda", "is_cpu", "is_meta", "ndim", "dim", "is_floating_point"}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
_EXPONENTS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
_BINARY = {
    "add": algebra.add,
    "mul": algebra.multiply,
    "multiply": algebra.multiply,
    "div": algebra.divide,
    "truediv": algebra.divide,
    "pow": algebra.power,
}
_REFLECTED = {"radd", "rmul", "rdiv", "rtruediv"}
_IN_PLACE = {"iadd", "imul", "idiv", "itruediv", "ipow"}


class _HiddenSize:
    """Takes the place of a size other than the width, since a verdict must hold for any."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("it uses the sizes of its input")

    __eq__ = __ne__ = __bool__ = __index__ = __hash__ = __repr__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = _refuse


def _name(func: Callable[..., Any]) -> str:
    """A property's name is on the descriptor whose __get__ this is."""
    return str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)  # type: ignore[attr-defined]


def _autocasts_norms(device: str) -> bool:
    """Some releases of PyTorch run rms_norm in f32 under autocast, on some devices."""
    return torch.is_autocast_enabled(device) and torch._C._dispatch_has_kernel_for_dispatch_key(
        "aten::rms_norm", f"Autocast{device.upper()}"
    )


class Recorder(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        # Each tensor is kept, so that no other gets its id.
        self._terms: dict[int, tuple[Tensor, int, Term]] = {}
        self._given: set[int] = set()
        self.give(x, Input())
        self.refusal: Refusal | None = None
        self.calls_aten = False
        # Whether the code has taken the mean of x's squares, and not of x as a LayerNorm does.
        self.has_squares = False

    def give(self, tensor: Tensor, term: Term) -> None:
        """Adds a tensor that the code starts with, and must not change."""
        self._given.add(id(tensor))
        self._note(tensor, term)

    def _note(self, tensor: Tensor, term: Term) -> Tensor:
        self._terms[id(tensor)] = (tensor, tensor._version, term)
        return tensor

    def term(self, value: object) -> Term:
        if isinstance(value, int | float):
            return float(value)
        if id(value) not in self._terms:
            raise Refusal(NO_FORMULA)
        tensor, version, term = self._terms[id(value)]
        if tensor._version != version:
            raise Refusal(WRITES)
        return term

    def check_given(self) -> None:
        for key in self._given:
            self.term(self._terms[key][0])

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        try:
            return self._follow(func, _name(func), args, kwargs or {})
        except Refusal as refusal:
            self.refusal = refusal
            raise

    def _follow(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in _FIXED:
            return func(*args, **kwargs)
        if name in ("shape", "size"):
            return self._sizes(*args, **kwargs)
        if name in _CASTS and "memory_format" not in kwargs:
            return self._cast(args[0], func(*args, **kwargs))
        if name in ("mean", "sum"):
            return self._reduce(func, name == "sum", *args, **kwargs)
        if name == "rms_norm":
            return self._aten_norm(*args, **kwargs)
        op = name.strip("_")
        in_place = op in _IN_PLACE or name == f"{op}_"
        if op in _REFLECTED:
            operands, op = list(args[::-1]), op[1:]
        else:
            operands, op = list(args), op[1:] if op in _IN_PLACE else op
        if op in _EXPONENTS:
            operands, op = [*operands, _EXPONENTS[op]], "pow"
        if op not in _BINARY or kwargs or len(operands) != 2:
            raise Refusal(f"it uses {name}, which no formula of ovd's has")
        if in_place and id(args[0]) in self._given:
            raise Refusal(WRITES)
        a, b = map(self.term, operands)
        result = func(*args)
        # In place, the op computes in the promoted dtype, and then rounds.
        dtype = torch.result_type(*operands) if in_place else result.dtype
        term = _BINARY[op](a, b, dtype)
        if dtype != result.dtype:
            term = algebra.cast(term, dtype, result.dtype)
        return self._note(result, term)

    def _sizes(self, tensor: Tensor, dim: int | None = None) -> object:
        sizes: tuple[object, ...] = tensor.shape
        if not isinstance(self.term(tensor), Operand):
            sizes = (*(_HiddenSize() for _ in sizes[:-1]), sizes[-1])
        return sizes if dim is None else sizes[dim]

    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        term = self.term(tensor)
        if result.device != tensor.device or result.dtype not in DTYPES:
            raise Refusal(f"it computes in {result.dtype}, on {result.device.type}")
        term = algebra.cast(term, tensor.dtype, result.dtype)
        return self._note(result, term)

    def _reduce(
        self,
        func: Any,
        is_sum: bool,
        tensor: Tensor,
        dim: Any = None,
        keepdim: bool = False,
        *,
        axis: Any = None,
        keepdims: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        if self.term(tensor) != Squares() or dtype not in (None, F32):
            self.has_squares &= self.term(tensor) != Input()
            raise Refusal(NO_FORMULA)
        self.has_squares = True
        dims = axis if dim is None else dim
        if (list(dims) if isinstance(dims, Sequence) else [dims]) not in ([-1], [tensor.dim() - 1]):
            raise Refusal(OTHER_DIMENSIONS)
        if not (keepdim or keepdims):
            raise Refusal(NO_FORMULA)
        return self._note(func(tensor, -1, True), Statistic(tensor.shape[-1] if is_sum else 1))

    def _aten_norm(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> Tensor:
        """Does not call aten's op, since ovd's hook would take that for a call of the job's."""
        self.has_squares = self.calls_aten = True
        if self.term(input) != Input():
            raise Refusal(NO_FORMULA)
        if tuple(normalized_shape) != input.shape[-1:]:
            raise Refusal(OTHER_DIMENSIONS)
        term = Normalised(torch.finfo(F32).eps if eps is None else float(eps))
        y = input.float() * (input.float().square().mean(-1, keepdim=True) + term.eps).rsqrt()
        if weight is not None:
            factor = self.term(weight)
            if not isinstance(factor, Operand) or factor.shape != input.shape[-1:]:
                raise Refusal(NO_FORMULA)
            term, y = term.then(Step("mul", factor)), y * weight
        dtype = F32 if _autocasts_norms(input.device.type) else input.dtype
        return self._note(y.to(dtype), term.then(Step("to", dtype)))
