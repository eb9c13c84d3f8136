"""Runs a module's code under the conditions of a call, and finds the plan that does the same."""

import gc
import threading
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ovd.torch._norms.algebra import Normalised
from ovd.torch._norms.code_watch import CodeWatch
from ovd.torch._norms.plan import DTYPES, F32, Operand, Plan, evaluate, fuse
from ovd.torch._norms.recorder import Recorder
from ovd.torch._norms.refusal import NO_FORMULA, WEIGHT_DTYPE, Refusal
from ovd.torch._norms.settings import Settings
from ovd.torch._norms.stand_in import Reader

# One of the rows is so small that eps affects its result.
_ROW_SCALES = (1.0, 1e-3, 30.0)
_MAX_ELEMENTS = 1 << 20

Autocast = torch.dtype | Literal[False]


class Conditions(NamedTuple):
    """
    All that the code may learn about a call, apart from the module's settings. Grad mode is not
    among them, and code that asks for it is refused: a checkpoint's two runs may differ in it.
    """

    device: torch.device
    dtype: torch.dtype
    rank: int
    width: int
    training: bool
    # For CUDA and the CPU, or False if it is off for both.
    autocast: tuple[Autocast, Autocast] | Literal[False]


class Verdict(NamedTuple):
    settings: Settings
    plan: Plan | None
    reason: str = ""
    # False if the code showed no sign of being an RMS norm.
    has_squares: bool = False


class _Probe:
    def __init__(self, module: nn.Module, stock: type[nn.Module], conditions: Conditions) -> None:
        self._module, self._stock, self._conditions = module, stock, conditions
        self._generator = torch.Generator().manual_seed(0)
        self._tensors: dict[str, Tensor] = {}
        self._settings = Settings()
        self._recorder: Recorder | None = None
        self.verdict = Verdict(self._settings, None, "its code could not be checked")

    def _random(self, shape: tuple[int, ...]) -> Tensor:
        if torch.Size(shape).numel() > _MAX_ELEMENTS:
            raise Refusal("its tensors are too large to check")
        return torch.randn(shape, generator=self._generator, dtype=F32, device="cpu")

    def _input(self) -> Tensor:
        device, dtype, rank, width, *_ = self._conditions
        rows = [self._random((width,)) * scale for scale in _ROW_SCALES]
        x = torch.stack(rows).view(-1, *[1] * (rank - 2), width) if rank > 1 else rows[0]
        return x.to(device, dtype)

    def _sample(self, name: str, like: Tensor) -> Tensor:
        assert self._recorder is not None
        if like.dtype not in DTYPES:
            raise Refusal(WEIGHT_DTYPE)
        # A weight that is sharded away is empty.
        shape = tuple(like.shape) if like.numel() else (self._conditions.width,)
        tensor = self._random(shape).to(self._conditions.device, like.dtype)
        if isinstance(like, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        self._tensors[name] = tensor
        self._recorder.give(tensor, Operand(name, (), like.dtype, shape))
        return tensor

    def _set_autocast(self) -> None:
        # Otherwise an autocast block in the module's code would end by emptying the job's cache.
        torch.autocast_increment_nesting()
        for device, dtype in zip(("cuda", "cpu"), self._conditions.autocast or (), strict=False):
            if dtype:
                torch.set_autocast_enabled(device, True)
                torch.set_autocast_dtype(device, dtype)

    def _find_plan(self) -> Plan:
        self._set_autocast()
        x = self._input()
        recorder = self._recorder = Recorder(x)
        watch = CodeWatch(self._stock, self._settings)
        watch.watch_class_attribute(self._stock, "forward")
        training = self._conditions.training
        reader = Reader(self._module, self._stock, training, self._settings, watch, self._sample)
        try:
            with recorder:
                y = watch.run(self._stock.forward, reader.stand_in, x)
        finally:
            reader.close()
        # A bare `except` in the code may have caught it.
        if refusal := watch.refusal or recorder.refusal:
            raise refusal
        recorder.check_given()
        term = recorder.term(y)
        if not isinstance(term, Normalised):
            raise Refusal(NO_FORMULA)
        plan = fuse(term.eps, term.steps, x, self._tensors, recorder.calls_aten)
        _compare(y, evaluate(plan, x, self._tensors), x.dtype)
        return plan

    def run(self) -> None:
        plan, reason = None, ""
        try:
            plan = self._find_plan()
        except Refusal as refusal:
            reason = str(refusal)
        except Exception as error:
            reason = f"its code could not be checked ({type(error).__name__}: {error})"
        self._settings.finish()
        has_squares = self._recorder is not None and self._recorder.has_squares
        self.verdict = Verdict(self._settings, plan, reason, has_squares)


def _compare(own: Tensor, planned: Tensor, x_dtype: torch.dtype) -> None:
    """Catches native code that changes a tensor unseen. The ops have already fixed the rounding."""
    if (own.dtype, own.shape) != (planned.dtype, planned.shape):
        raise Refusal(NO_FORMULA)
    tolerance = 1e-4 if own.dtype == x_dtype == F32 else 3e-2
    if not torch.allclose(own.float(), planned.float(), tolerance, tolerance):
        raise Refusal(NO_FORMULA)


def probe(module: nn.Module, stock: type[nn.Module], conditions: Conditions) -> Verdict:
    """
    A new thread has none of the job's modes, saved-tensor hooks, debugger or profiler. So the probe
    is not seen by a checkpoint, and does not depend on where it was first needed.
    """
    work = _Probe(module, stock, conditions)
    thread = threading.Thread(target=work.run, name="ovd-probe", daemon=True)
    # A finaliser that ran in that thread would be taken for the module's code.
    collects = gc.isenabled()
    gc.disable()
    try:
        thread.start()
        thread.join()
    except RuntimeError as error:
        return Verdict(Settings(), None, f"its code could not be checked ({error})")
    finally:
        if collects:
            gc.enable()
    return work.verdict
