"""Every experts class of the installed transformers, against its own code."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, counts
from harness.shim_experts import F32, step

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape", "ignore:ovd leaves")

DECORATED = re.compile(r"^@use_experts_implementation.*?^class (\w+)", re.MULTILINE | re.DOTALL)
CLASSES = [
    pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in DECORATED.findall(path.read_text())
]
EXPERTS, WIDTH, INNER, TOKENS = 5, 48, 16, 40


class Config:
    """Has whatever an experts class asks for, going by the name."""

    def __init__(self, implementation):
        self._experts_implementation = implementation

    def __getattr__(self, name):
        for pattern, value in [
            ("limits$", [1.5]),
            ("limit|cap|alpha", 1.5),
            ("eps", 1e-5),
            ("_act$|activation", "silu"),
            ("experts$", EXPERTS),
            ("intermediate|ffn", INNER),
            ("size$|dim$", WIDTH),
        ]:
            if re.search(pattern, name):
                return value
        raise AttributeError(name)


def test_the_classes_are_found():
    assert {"MixtralExperts", "GptOssExperts", "NemotronHExperts"} < {each.id for each in CLASSES}


@both_backends
@pytest.mark.parametrize(("path", "name"), CLASSES)
def test_a_class_gives_its_own_numbers(use, device, path, name):
    ovd.torch.register_experts()
    kind = getattr(importlib.import_module(path), name)
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind.__init__).parameters else {}
    module = kind(Config("ovd"), **layer).to(device)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.3)
    own = copy.deepcopy(module)
    own.config._experts_implementation = "eager"
    weights, index = torch.rand(TOKENS, EXPERTS, device=device).topk(2)
    x, dy = torch.randn(2, TOKENS, WIDTH, device=device)
    given = (x.requires_grad_(), index, weights.requires_grad_(), dy)

    for got, wanted in zip(step(module, *given), step(own, *given), strict=True):
        assert_near(got, wanted, F32)

    # ovd applies no norm after the experts. It must compute all the others.
    has_norm = getattr(module, "has_post_expert_norm", False)
    assert counts("grouped_gemm").get("stock", 0) == (0 if has_norm else 6)
    left = {"": "its own code gives other results than ovd's"} if has_norm else {}
    assert ovd.torch.patch(module).experts_left == left
