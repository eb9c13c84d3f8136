"""Every RMS norm class of the installed transformers and diffusers, against its own code."""

import importlib
import inspect
import re
import types
from pathlib import Path

import pytest
import torch
import transformers

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, counts
from harness.shim_norms import BF16, F16, F32, WIDTH, assert_like_stock, pair

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")

RMS_NAMED = re.compile(r"^class (\w*(?:RMS_?Norm|L2Norm)\w*)\(", re.MULTILINE | re.IGNORECASE)
# The least number that must be patched, for each release of transformers that is tested.
LEAST = {"5.17": 150, "5.27": 190}
# x's dtype, the weight's, whether it trains, and whether it is under autocast.
CALLS = [(BF16, BF16, True, False), (F32, F32, False, False), (BF16, F32, True, True)]
CONFIG = types.SimpleNamespace(hidden_size=WIDTH, rms_norm_eps=1e-3, norm_eps=1e-3)


def rms_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in RMS_NAMED.findall(path.read_text()):
            yield getattr(importlib.import_module(modeling(path.parent.name, path.stem)), name)


def modeling(family, stem=None):
    return f"transformers.models.{family}.{stem or f'modeling_{family}'}"


def build(kind):
    """Goes by the names of the constructor's parameters."""
    arguments = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if "eps" in name:
            arguments[name] = 1e-3
        elif re.search("^(hidden_size|dim)$", name) or (
            parameter.default is parameter.empty
            and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ):
            arguments[name] = CONFIG if name == "config" else WIDTH
    return kind(**arguments)


def is_served_like_stock(module, stock, device, x_dtype, weight_dtype, training, autocast):
    for each in (module, stock):
        each.to(device, weight_dtype).train(training)
    counts()
    with torch.autocast(device, BF16, enabled=autocast):
        assert_like_stock(module, stock, 0.1 * torch.randn(4, 8, WIDTH).to(device, x_dtype))
    return counts() == {"leased": 1}


@both_backends
@pytest.mark.slow
def test_transformers_norms_are_patched_and_right(serving, device):
    served, left = [], {}
    for kind in rms_classes():
        try:
            built = build(kind).to(device)
        except AttributeError as error:
            left[kind.__name__] = f"it needs a real config: {error}"
            continue
        module, stock, report = pair(built)
        if "" not in report.patched:
            left[kind.__name__] = report.left.get("", "it is no norm itself")
        elif {is_served_like_stock(module, stock, device, *call) for call in CALLS} == {True}:
            served.append(kind.__name__)
        else:
            left[kind.__name__] = "it is patched, but runs its own code with some dtypes"
    print(f"{len(served)} served, {len(left)} not:", *left.items(), sep="\n")
    release = ".".join(transformers.__version__.split(".")[:2])
    assert len(served) >= LEAST.get(release, 0.8 * (len(served) + len(left)))


@both_backends
@pytest.mark.parametrize("x_dtype", [F32, BF16, F16])
@pytest.mark.parametrize("weight_dtype", [F32, BF16, F16])
def test_t5s_norm_with_each_pair_of_dtypes(serving, device, x_dtype, weight_dtype):
    module, stock, report = pair(importlib.import_module(modeling("t5")).T5LayerNorm(WIDTH))
    assert report.patched == [""]
    assert is_served_like_stock(module, stock, device, x_dtype, weight_dtype, True, False)


@both_backends
def test_a_t5_model(serving, device):
    config = transformers.T5Config(vocab_size=32, d_model=WIDTH, d_ff=32, num_layers=1, d_kv=8)
    model, stock, report = pair(transformers.T5ForConditionalGeneration(config).to(device).eval())
    assert str(report) == "patched 7 of 7 RMSNorm modules"
    ids = torch.arange(16, device=device).view(2, 8)
    assert_near(*(each(ids, decoder_input_ids=ids).logits for each in (model, stock)), slack=10)
    assert counts() == {"leased": 7}


@both_backends
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {}),
        ("RMSNorm", {"bias": True}),
        ("RMSNorm", {"elementwise_affine": False}),
        ("MochiRMSNorm", {}),
        ("MochiRMSNorm", {"elementwise_affine": False}),
    ],
)
def test_diffusers_norms(serving, device, name, options):
    kind = getattr(pytest.importorskip("diffusers.models.normalization"), name)
    module, stock, report = pair(kind(WIDTH, eps=1e-3, **options))
    assert report.patched == [""]
    for call in [*CALLS, (F32, BF16, False, False)]:
        assert is_served_like_stock(module, stock, device, *call)


def test_a_diffusers_model_lists_only_its_rms_norms(use):
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)
    assert str(ovd.torch.patch(model)) == "patched 6 of 6 RMSNorm modules"
