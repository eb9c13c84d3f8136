"""Patches each transformers model as it is built, without importing transformers."""

import functools
import sys
import traceback
from types import ModuleType
from typing import Any

from ovd._imports import when_imported
from ovd.torch._experts.choice import MOE_MODULE
from ovd.torch._experts.switch import register_experts
from ovd.torch._patch import patch, patch_norms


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
        if _is_part_of_another(self, model_class):
            # Only the whole model's config tells whether its experts are about to be quantised.
            patch_norms(self)
        else:
            sys.stderr.write(f"ovd: {type(self).__name__}: {patch(self)}\n")

    model_class.post_init = post_init
    if MOE_MODULE in sys.modules:
        register_experts()


def patch_new_models() -> None:
    when_imported("transformers.modeling_utils", _hook)
