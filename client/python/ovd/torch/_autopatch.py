"""Patches each model as it is built, without importing transformers or waiting for the shim."""

import contextlib
import functools
import sys
import traceback
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ovd import _core
from ovd._imports import when_imported
from ovd.torch import _native
from ovd.torch._experts.choice import MOE_MODULE
from ovd.torch._experts.switch import register_experts
from ovd.torch._norms import switch as norms
from ovd.torch._patch import patch_without_loading
from ovd.torch._report import reporter

# A module is registered again whenever its container is sliced, even after unpatch().
_registered: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Every module but a model's outermost is built first, and then given to its parent."""
    if torch.compiler.is_compiling() or module is None or _native.problem():
        return
    # Whatever is odd about a module, it is the job's, and works without ovd.
    with contextlib.suppress(Exception):
        if isinstance(parent, torch.jit.ScriptModule):
            # Its constructor compiles the source of each class, with no word to the modules.
            for each in module.modules():
                norms.switch_back(each)
        elif id(module) not in _registered:
            _registered[id(module)] = module
            norms.switch(module)


def _is_part_of_another(model: object, model_class: type) -> bool:
    builders = (
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "__init__"
    )
    return any(isinstance(each, model_class) and each is not model for each in builders)


def _hook(module: ModuleType) -> None:
    """Wraps post_init, which every model's constructor calls last, however the model is made."""
    model_class = module.PreTrainedModel
    stock = model_class.post_init

    @functools.wraps(stock)
    def post_init(self: Any) -> None:
        stock(self)
        # Only the whole model's config tells whether its experts are about to be quantised.
        if not _is_part_of_another(self, model_class) and not _native.problem():
            with contextlib.suppress(Exception):
                patched = patch_without_loading(self)
                if reporter.is_first_rank():
                    _core.say(f"ovd: {type(self).__name__}: {patched}")

    model_class.post_init = post_init
    if MOE_MODULE in sys.modules:
        register_experts()


def patch_new_models() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_registration)
    when_imported("transformers.modeling_utils", _hook)
