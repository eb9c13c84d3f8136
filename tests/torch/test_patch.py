"""patch() on small transformers models, against the same models unpatched."""

import copy
import importlib
import io
import pickle

import pytest
import torch
import torch.utils.checkpoint
import transformers
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import ovd.torch
from harness import both_backends
from harness.shim import assert_same_gradients

WIDTH = 64
SIZES = {
    "vocab_size": 64,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
PER_LAYER = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 32}
FAMILIES = {
    "llama": {},
    "llama4_text": {"intermediate_size_mlp": 64, "num_local_experts": 2},
    "mistral": {},
    "ministral": {},
    "mixtral": {"num_local_experts": 2},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS | HYBRID,
    "qwen3_5_text": HYBRID,
    "gemma": {},
    "gemma2": {},
    "gemma3_text": LAYERS,
    "gemma3n_text": LAYERS | PER_LAYER | {"num_kv_shared_layers": 0, "laurel_rank": 8},
    "gemma4_text": LAYERS | PER_LAYER | {"global_head_dim": 32},
}
ON_A_GPU = ("llama", "gemma3_text")
# One class of each formula.
NORMS = {
    "llama": ("llama", "LlamaRMSNorm", {}),
    "gemma": ("gemma", "GemmaRMSNorm", {}),
    "gemma3n": ("gemma3n", "Gemma3nRMSNorm", {}),
    "unscaled": ("gemma3n", "Gemma3nRMSNorm", {"with_scale": False}),
}
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def vary_norms(model):
    """Fresh weights are all 0 or all 1, which would hide a wrong formula."""
    for module in model.modules():
        if "Norm" in type(module).__name__:
            for weight in module.parameters():
                weight.data += 0.3 * torch.randn_like(weight)
    return model


def make_model(family="llama"):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    return vary_norms(transformers.AutoModelForCausalLM.from_config(config))


def make_norm(family="llama", name="LlamaRMSNorm", options=None):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return vary_norms(getattr(module, name)(WIDTH, eps=1e-3, **options or {}))


def patched_copy(stock):
    model = copy.deepcopy(stock)
    assert ovd.torch.patch(model).patched
    return model


def logits(model):
    tokens = torch.arange(1, 17, device=model.device).view(2, 8)
    return model(tokens, use_cache=False).logits


def step(model):
    """The logits and all gradients."""
    out = logits(model)
    out.float().logsumexp(-1).square().mean().backward()
    return {"logits": out, **{name: weight.grad for name, weight in model.named_parameters()}}


def leased():
    """Since it was last asked."""
    return ovd.torch.stats(reset=True)["rms_norm"]["leased"]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_served_like(model, stock):
    leased()
    assert_close(logits(model), logits(stock))
    assert leased() == 5


@pytest.mark.parametrize(
    ("backend", "family"),
    [("host", family) for family in FAMILIES]
    + [pytest.param("cuda", family, marks=pytest.mark.gpu) for family in ON_A_GPU],
)
def test_a_family_trains_as_stock_does(serving, device, family):
    stock = make_model(family).to(device)
    model = copy.deepcopy(stock)
    report = ovd.torch.patch(model)
    assert all("gate" in reason for reason in report.left.values())
    calls = []
    for name in report.patched:
        model.get_submodule(name).register_forward_hook(lambda *_: calls.append(None))

    assert_close(step(model), step(stock))
    assert ovd.torch.stats()["rms_norm_backward"]["leased"] == leased() == len(calls) >= 5


@both_backends
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3)])
def test_permuted_rows_keep_their_layout(serving, device, compiled, order):
    stock = make_norm(*next(iter(NORMS.values()))).to(device)
    module = patched_copy(stock)
    if compiled:
        torch.compiler.reset()
        module = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(2, 5, 3, WIDTH, device=device).permute(order)
    y, expected = module(x), stock(x)
    assert leased() == (0 if compiled else 1)
    assert y.stride() == expected.stride()
    assert_close(y, expected)


def test_what_only_the_module_can_do_is_left_to_it(serving):
    stock = make_norm(*next(iter(NORMS.values())))
    module = patched_copy(stock)
    with torch.inference_mode():
        constant = torch.randn(4, WIDTH, dtype=BF16)
    for x in (torch.tensor(2.0), torch.randn(WIDTH, 4).T, constant):
        y, expected = module(x), stock(x)
        assert_same_bits(y, expected)
        assert y.stride() == expected.stride()
    assert_same_bits(
        torch.fx.symbolic_trace(torch.nn.Sequential(module))(constant), stock(constant)
    )
    assert leased() == 0


@both_backends
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("weight_dtype", [BF16, F32], ids=["bf16", "f32-weight"])
def test_a_declined_call_under_a_checkpoint(use, device, norm, weight_dtype):
    stock = make_norm(*NORMS[norm]).to(device, weight_dtype)
    x = torch.randn(64, WIDTH).to(device, BF16).requires_grad_()
    with pytest.warns(UserWarning, match="no new shape"):
        y = torch.utils.checkpoint.checkpoint(patched_copy(stock), x, use_reentrant=False)
    expected = stock(x)
    assert y.dtype == expected.dtype
    assert (y != expected).float().mean() < 0.01
    assert_same_gradients(y, expected, (x,), slack=3)


@both_backends
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, F32)], ids=["bf16", "f32-weight"])
def test_rounding_and_dtype_are_kept(serving, device, norm, dtypes):
    stock = make_norm(*NORMS[norm]).to(device, dtypes[1])
    x = (0.1 * torch.randn(64, WIDTH)).to(device, dtypes[0])
    y, expected = patched_copy(stock)(x), stock(x)
    assert leased() == 1
    assert y.dtype == expected.dtype
    # The order of a sum flips a rare element. Rounding at another point changes a quarter of them.
    assert (y != expected).float().mean() < 0.01
    torch.testing.assert_close(y, expected, rtol=2e-2, atol=0)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "dtypes", [(F32, BF16), (F16, BF16), (F16, F16), (torch.float64,) * 2, (F32, torch.float64)]
)
def test_unusual_dtypes_give_stocks_results(serving, norm, dtypes):
    stock = make_norm(*NORMS[norm]).to(dtypes[1])
    x = torch.randn(4, WIDTH).to(dtypes[0])
    torch.testing.assert_close(patched_copy(stock)(x), stock(x), rtol=2e-3, atol=0)


@both_backends
@pytest.mark.filterwarnings("ignore:ovd")
@pytest.mark.parametrize("family", ON_A_GPU)
def test_no_daemon_gives_stocks_bits(use, device, family):
    stock = make_model(family).to(device, BF16)
    assert_same_bits(step(patched_copy(stock)), step(stock))
    counts = ovd.torch.stats()["rms_norm"]
    assert counts["leased"] == 0 < counts["stock"]


def test_the_report_says_what_is_left_and_why(use):
    replaced = make_norm()
    replaced.forward = torch.neg
    left = {
        "aten": (torch.nn.RMSNorm((2, WIDTH)), "only the hook"),
        "gated": (make_norm("qwen3_next", "Qwen3NextRMSNormGated"), "gate"),
        "grouped": (make_norm("qwen4_exp", "Qwen4ExpTextRMSNorm", {"group_size": 16}), "reshape"),
        "replaced": (replaced, "replaced its forward"),
    }
    modules = {name: module for name, (module, _) in left.items()}
    classes = [type(module) for module in modules.values()]
    model = torch.nn.ModuleDict({"plain": make_norm(), "linear": torch.nn.Linear(2, 2), **modules})

    report = ovd.torch.patch(model)
    assert report.patched == ["plain"]
    assert report.left.keys() == left.keys()
    assert all(words in report.left[name] for name, (_, words) in left.items())
    assert [type(module) for module in modules.values()] == classes


def test_the_report_reads_as_one_line(use):
    assert str(ovd.torch.patch(make_model())) == "patched 5 of 5 RMSNorm modules"
    assert str(ovd.torch.patch(torch.nn.Linear(2, 2))) == "no RMSNorm modules"
    gated = (make_norm("qwen3_next", "Qwen3NextRMSNormGated") for _ in range(3))
    model = torch.nn.Sequential(make_norm(), *gated)
    assert str(ovd.torch.patch(model)) == (
        "patched 1 of 4 RMSNorm modules; left 1 and 2 more: it takes a gate or another second input"
    )


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x * self.weight, "no formula"),
        (lambda self, x: x * self.gain, "could not be checked (AttributeError"),
    ],
    ids=["other-maths", "raises"],
)
def test_a_known_class_with_other_code_is_left(use, monkeypatch, forward, reason):
    monkeypatch.setattr(LlamaRMSNorm, "forward", forward)
    assert reason in ovd.torch.patch(make_norm()).left[""]


def test_only_a_module_can_be_patched():
    with pytest.raises(TypeError, match="model is a str"):
        ovd.torch.patch("llama")


@pytest.mark.slow
def test_without_a_shim_everything_is_left(run_script, tmp_path):
    source = """
        import ovd.torch
        from transformers.models.llama.modeling_llama import LlamaRMSNorm
        print(ovd.torch.patch(LlamaRMSNorm(8)))
    """
    done = run_script(source, env={"CXX": "false", "OVD_CACHE": str(tmp_path)})
    assert done.stdout == (
        "patched 0 of 1 RMSNorm modules; left the model: ovd's shim could not be loaded\n"
    )


def test_patching_changes_no_state_and_can_be_repeated_and_undone(serving):
    stock = make_model()
    model = copy.deepcopy(stock)
    weights, random_state = list(model.parameters()), torch.get_rng_state()
    report = ovd.torch.patch(model)
    assert ovd.torch.patch(model) == report
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(now is before for now, before in zip(model.parameters(), weights, strict=True))
    assert_same_bits(model.state_dict(), stock.state_dict())
    assert isinstance(model.model.norm, LlamaRMSNorm)
    assert repr(model) == repr(stock)
    assert_served_like(model, stock)

    assert ovd.torch.unpatch(model) == report.patched
    assert ovd.torch.unpatch(model) == []
    assert type(model.model.norm) is LlamaRMSNorm
    assert_same_bits(logits(model), logits(stock))
    assert leased() == 0


def test_hooks_keywords_and_later_changes_are_honoured(serving):
    stock, x = make_norm(), torch.randn(4, WIDTH)
    stock.register_forward_pre_hook(lambda _, args: tuple(arg + 1 for arg in args))
    norm = patched_copy(stock)
    for each in (stock, norm):
        each.variance_epsilon = 0.5
        torch.nn.utils.parametrize.register_parametrization(each, "weight", torch.nn.Tanh())
    assert_close(norm(x), stock(x))
    assert leased() == 1
    assert_close(norm(hidden_states=x), stock(hidden_states=x))


@both_backends
def test_a_model_is_patched_on_meta_and_filled_later(serving, device):
    stock = make_model().to(device)
    with torch.device("meta"):
        model = make_model()
        assert len(ovd.torch.patch(model).patched) == 5
    model.to_empty(device=device).load_state_dict(stock.state_dict())
    model.model.rotary_emb = stock.model.rotary_emb
    assert_served_like(model, stock)


def test_the_dtype_can_change_after_patching(serving):
    stock, x = make_norm(), torch.randn(4, WIDTH, dtype=BF16)
    torch.testing.assert_close(patched_copy(stock).to(BF16)(x), stock.to(BF16)(x))
    assert leased() == 1


def test_a_deep_copy_is_patched_and_has_its_own_weights(serving):
    stock = make_model()
    model = patched_copy(stock)
    twin = copy.deepcopy(model)
    model.model.norm.weight.data.zero_()
    assert_served_like(twin, stock)


def test_what_is_saved_loads_as_stock(serving, tmp_path):
    stock = make_model()
    model, file = patched_copy(stock), io.BytesIO()
    pickled = pickle.dumps(model)
    assert b"ovd.torch" not in pickled
    torch.save(model, file)
    model.save_pretrained(tmp_path)
    for loaded in (
        pickle.loads(pickled),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
    ):
        assert type(loaded.model.norm) is LlamaRMSNorm
        assert_same_bits(loaded.state_dict(), stock.state_dict())
        assert_close(logits(loaded), logits(stock))
    assert_served_like(model, stock)


@pytest.mark.parametrize("first", ["patch", "offload"])
def test_offloaded_weights_are_served(serving, first):
    accelerate = pytest.importorskip("accelerate")
    stock = make_model()
    model = patched_copy(stock) if first == "patch" else copy.deepcopy(stock)
    accelerate.cpu_offload(model, execution_device="cpu")
    ovd.torch.patch(model)
    assert model.model.norm.weight.is_meta
    tokens = torch.arange(1, 9).view(1, 8)
    assert_close(model(tokens).logits, stock(tokens).logits)
    assert leased() == 5

    ovd.torch.unpatch(model)
    assert_same_bits(model(tokens).logits, stock(tokens).logits)
    assert leased() == 0


def test_gradient_checkpointing(serving):
    stock = make_model()
    model = patched_copy(stock)
    model.gradient_checkpointing_enable()
    assert_close(step(model), step(stock))
    assert leased() > 5


@both_backends
def test_a_model_compiles_as_one_graph(serving, device):
    stock = make_model().to(device)
    model = patched_copy(stock)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_close(step(model), step(stock))
    assert leased() == 0


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_does_not_need_ovd(serving, strict):
    stock, x = make_norm(), torch.randn(4, WIDTH)
    exported = torch.export.export(patched_copy(stock), (x,), strict=strict)
    assert "ops.ovd" not in exported.graph_module.code
    assert_same_bits(exported.module()(x), stock(x))
