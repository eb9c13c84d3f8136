"""
Makes a job run the configuration that was tried.

An autotuner would choose anew in the job, and for each token count. So a trial lets each one
choose once, and notes the sizes of the launches that used the choice. The job recognises launches
by those sizes, which works in the backward pass too, where no guard is on the stack.
"""

import contextlib
import copy
import functools
import hashlib
import importlib
import math
import re
import sys
import weakref
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from types import FrameType
from typing import Any

import torch

from ovd.torch._guard.functions import wrappers
from ovd.torch._guard.records import Args, Function, Kwargs

# The modules that have a class Autotuner, and its method that launches.
_AUTOTUNERS = {"triton.runtime.autotuner": "run", "quack.autotuner": "__call__"}
_MOST_REMEMBERED_LAUNCHES = 4096
_GUARD_PACKAGE = "ovd.torch._guard."


@dataclass
class _Choice:
    """A configuration, and the launches that used it. The strings but `module` are hashes."""

    module: str
    tuner: str
    kind: str  # the dtypes, and the arguments of the tuner's key that are not numbers
    config: str
    least: list[int]  # each tensor's number of elements
    most: list[int]

    def distance(self, sizes: list[int]) -> float:
        return sum(
            abs(math.log((size + 1) / (min(max(size, least), most) + 1)))
            for size, least, most in zip(sizes, self.least, self.most, strict=False)
        )


class _Tuner:
    """What is known of one autotuner."""

    def __init__(self, tuner: Any) -> None:
        function = wrappers.innermost(tuner)
        module = str(function.__module__).replace("__mp_main__", "__main__")
        self.configs, configs = list(tuner.configs), list(map(str, tuner.configs))
        self.name = _hash((module, getattr(function, "__name__", ""), tuner.arg_names, configs))
        # For each launch, a copy of the tuner that has only its configuration, or None.
        self.launches: dict[object, Any] = {}


_choices: list[_Choice] = []
_tuners: weakref.WeakKeyDictionary[Any, _Tuner] = weakref.WeakKeyDictionary()
_patched: set[str] = set()
_in_trial = False


def _hash(value: object) -> str:
    text = re.sub(r" at 0x[0-9a-f]+", "", str(value))
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _describe(tuner: Any, args: Args, kwargs: Kwargs) -> tuple[str, list[int]]:
    named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    tensors = {name: each for name, each in named.items() if isinstance(each, torch.Tensor)}
    dtypes = [(name, each.dtype) for name, each in tensors.items()]
    words = [named[key] for key in tuner.keys if isinstance(named.get(key), str | bool)]
    return _hash((dtypes, words)), [each.numel() for each in tensors.values()]


def _with_config(tuner: Any, choice: _Choice, args: Args, kwargs: Kwargs) -> Any:
    """A copy of a tuner that has one configuration, and so benchmarks nothing."""
    single = copy.copy(tuner)
    single.nargs = dict(zip(tuner.arg_names, args, strict=False))
    single.perf_model = None
    # The kernel's author may rule the choice out for this size. Both sides then take the first.
    allowed = list(single.prune_configs(kwargs))
    single.configs = [next((c for c in allowed if _hash(c) == choice.config), allowed[0])]
    return single


def _is_inside_guard() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module != __name__ and module.startswith(_GUARD_PACKAGE):
            return True
        frame = frame.f_back
    return False


def _adopted(tuner: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    kind, sizes = _describe(tuner, args, kwargs)
    choices = [each for each in _choices if each.tuner == name]
    if not choices:
        return None
    nearest = min(choices, key=lambda each: (each.kind != kind, each.distance(sizes)))
    # Sizes that depend on the data may lie outside those of the trial.
    if (nearest.kind == kind and not nearest.distance(sizes)) or _is_inside_guard():
        return _with_config(tuner, nearest, args, kwargs)
    return None


def _launch_key(tuner: Any, args: Args, kwargs: Kwargs) -> object:
    keys, tensor = tuner.keys, torch.Tensor
    return tuple(
        [
            (value.shape, value.dtype) if isinstance(value, tensor) else name in keys and str(value)
            for name, value in (*zip(tuner.arg_names, args, strict=False), *kwargs.items())
        ]
    )


def _patch(module: str) -> None:
    cls, method = importlib.import_module(module).Autotuner, _AUTOTUNERS[module]
    original: Function = getattr(cls, method)

    @functools.wraps(original)
    def launch(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) < 2 or torch.compiler.is_dynamo_compiling():
            return original(tuner, *args, **kwargs)
        known = _tuners.get(tuner)
        if not known or known.configs != list(tuner.configs):
            known = _tuners[tuner] = _Tuner(tuner)
        key = _launch_key(tuner, args, kwargs)
        single = known.launches.get(key, False)
        if single is False:
            if _in_trial:
                kind, sizes = _describe(tuner, args, kwargs)
                choice = next(
                    (c for c in _choices if (c.tuner, c.kind) == (known.name, kind)), None
                )
                if choice is None:
                    result = original(tuner, *args, **kwargs)
                    config = _hash(tuner.best_config)
                    _choices.append(_Choice(module, known.name, kind, config, sizes, sizes))
                    return result
                choice.least = list(map(min, choice.least, sizes))
                choice.most = list(map(max, choice.most, sizes))
            if len(known.launches) >= _MOST_REMEMBERED_LAUNCHES:
                known.launches.clear()
            single = known.launches[key] = _adopted(tuner, known.name, args, kwargs)
        if single is None:
            return original(tuner, *args, **kwargs)
        tuner.best_config = single.configs[0]
        return original(single, *args, **kwargs)

    if module not in _patched:
        _patched.add(module)
        setattr(cls, method, launch)


@contextlib.contextmanager
def pin_first() -> Iterator[None]:
    """In a worker. Each autotuner keeps its first choice for the rest of the trial."""
    global _in_trial
    for module in _AUTOTUNERS.keys() & sys.modules.keys():
        _patch(module)
    _choices.clear()
    _tuners.clear()
    _in_trial = True
    try:
        yield
    finally:
        _in_trial = False


def record() -> list[dict[str, Any]]:
    """The choices of the last trial, for adopt()."""
    return [asdict(choice) for choice in _choices]


def adopt(recorded: list[dict[str, Any]] | None, call_key: str = "") -> None:
    """In a job, before the kernel runs for a new call. The first choice for a launch stays."""
    for choice in (_Choice(**each) for each in recorded or ()):
        if choice.module in _AUTOTUNERS and choice not in _choices:
            _patch(choice.module)
            _choices.append(choice)
    for tuner, known in list(_tuners.items()) if recorded else ():
        known.launches = {key: each for key, each in known.launches.copy().items() if each}
        if (edited := _Tuner(tuner)).name != known.name:
            _tuners[tuner] = edited
