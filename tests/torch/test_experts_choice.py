"""How transformers' models come to use ovd's experts, and cease to."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers.integrations.moe import (
    ALL_EXPERTS_FUNCTIONS,
    ExpertsInterface,
    use_experts_implementation,
)

import ovd.torch
from harness import both_backends
from harness.shim import counts
from harness.shim_experts import DEFAULT, skip_unless_compiled_by_ovd

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "num_experts_per_tok": 2,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
}
NAMES = ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]
IDS = torch.arange(1, 17).view(2, 8)


def make_model(family="qwen3_moe", **options):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def products(work):
    """How many were offered to ovd."""
    ovd.torch.stats(reset=True)
    work()
    return counts("grouped_gemm").get("stock", 0)


def step(model):
    out = model(IDS, labels=IDS, use_cache=False)
    return out.logits, *torch.autograd.grad(out.loss, list(model.parameters()))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_with_eager_experts(use, family):
    ovd.torch.register_experts()
    model = make_model(family, experts_implementation="eager")
    for name, weight in model.named_parameters():
        if "experts" in name:
            weight.data.normal_(std=0.1)
    wanted = step(model)
    model.set_experts_implementation("ovd")
    torch.testing.assert_close(step(model), wanted)
    assert counts("grouped_gemm")["stock"] == 12


@both_backends
def test_generate_uses_it_for_each_token(use, device):
    model = make_model().to(device).eval()
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False}
    wanted = model.generate(IDS.to(device), **options)
    ovd.torch.patch(model)
    assert torch.equal(model.generate(IDS.to(device), **options), wanted)
    assert counts("grouped_gemm")["stock"] == 5 * 4


def test_patching_can_be_repeated_and_undone(use):
    model = make_model()
    report = ovd.torch.patch(model)
    assert (report.experts, report.experts_left) == (NAMES, {})
    assert str(report) == "patched 9 of 9 RMSNorm modules; patched 2 of 2 experts modules"
    assert model.get_experts_implementation() == {"": "ovd"}
    assert ovd.torch.patch(model) == report
    twin = copy.deepcopy(model)

    assert ovd.torch.unpatch(model) == report.patched + NAMES
    assert model.get_experts_implementation() == {"": DEFAULT}
    assert products(lambda: model(IDS)) == 0
    assert products(lambda: twin(IDS)) == 4
    assert ovd.torch.unpatch(twin) == report.patched + NAMES


@pytest.mark.parametrize("choice", ["eager", "batched_mm", "ovd"])
def test_the_users_choice_is_kept(use, choice):
    ovd.torch.register_experts()
    model = make_model(experts_implementation=choice)
    report = ovd.torch.patch(model)
    if choice == "ovd":
        assert report.experts == NAMES
    else:
        assert str(report).endswith(f"and 1 more: the experts implementation is '{choice}'")
    assert ovd.torch.unpatch(model) == report.patched
    assert model.get_experts_implementation() == {"": choice}


@pytest.mark.parametrize("before", sorted({DEFAULT, "grouped_mm"}))
def test_a_model_goes_back_to_what_it_had(use, monkeypatch, before):
    model = make_model(experts_implementation=before)
    assert ovd.torch.patch(model).experts == NAMES
    assert pickle.loads(pickle.dumps(model)).get_experts_implementation() == {"": before}

    stock, calls = ALL_EXPERTS_FUNCTIONS[before], []

    def counted(module, x, *routing):
        calls.append(type(x))
        return stock(module, x, *routing)

    class Subclass(torch.Tensor):
        pass

    monkeypatch.setitem(ExpertsInterface._global_mapping, before, counted)
    x, index = torch.randn(2, 64).as_subclass(Subclass), torch.tensor([[0, 1], [2, 3]])
    model.get_submodule(NAMES[0])(x, index, torch.rand(2, 2))
    assert calls.count(Subclass) == 1

    ovd.torch.unpatch(model)
    assert model.get_experts_implementation() == {"": before}


def test_a_choice_made_after_patching_is_kept(use):
    model = make_model()
    ovd.torch.patch(model)
    model.set_experts_implementation("eager")
    ovd.torch.unpatch(model)
    assert model.get_experts_implementation() == {"": "eager"}


def test_experts_within_a_larger_model(use):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    text = SIZES | FAMILIES["qwen3_moe"]
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    before = model.get_experts_implementation()
    assert len(ovd.torch.patch(model).experts) == 2
    assert DEFAULT not in model.get_experts_implementation().values()
    assert products(lambda: model(IDS)) == 4
    ovd.torch.unpatch(model)
    assert model.get_experts_implementation() == before


def test_a_quantised_model_is_left(use):
    model = make_model()
    model.config.quantization_config = {"quant_method": "fp8"}
    assert ovd.torch.patch(model).experts_left == dict.fromkeys(NAMES, "the model is quantised")
    assert model.get_experts_implementation() == {"": DEFAULT}


def test_a_class_with_its_own_table_is_left(use):
    class Table(ExpertsInterface):
        _global_mapping = {"grouped_mm": None}  # noqa: RUF012

    @use_experts_implementation(experts_interface=Table())
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()

    model = make_model()
    model.model.layers[1].mlp.experts = Experts(model.config)
    assert list(ovd.torch.patch(model).experts_left) == NAMES


def test_what_is_saved_loads_without_ovd(use, tmp_path):
    model = make_model()
    ovd.torch.patch(model)
    model.save_pretrained(tmp_path)
    assert "ovd" not in (tmp_path / "config.json").read_text()
    pickled = pickle.dumps(model)
    assert b"ovd" not in pickled
    load = transformers.AutoModelForCausalLM.from_pretrained
    for loaded, choice in [
        (pickle.loads(pickled), DEFAULT),
        (load(tmp_path), DEFAULT),
        (load(tmp_path, experts_implementation="ovd"), "ovd"),
    ]:
        assert loaded.get_experts_implementation() == {"": choice}
        torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)


def test_a_patched_model_compiles_as_one_graph(use):
    skip_unless_compiled_by_ovd("cpu")
    model = make_model()
    wanted = step(model)
    ovd.torch.patch(model)
    model.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(model), wanted)
    assert counts("grouped_gemm")["stock"] == 12


@pytest.mark.slow
def test_without_a_shim_the_name_stands_for_the_default(run_script, tmp_path):
    source = """
        import torch, transformers, ovd.torch
        config = transformers.MixtralConfig(
            vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1
        )
        model = transformers.MixtralForCausalLM(config)
        print(*ovd.torch.patch(model).experts_left.values())
        ovd.torch.register_experts()
        model.set_experts_implementation("ovd")
        model(torch.tensor([[1, 2]]))
    """
    done = run_script(source, env={"CXX": "false", "OVD_CACHE": str(tmp_path)})
    assert (done.returncode, done.stdout) == (0, "ovd's shim could not be loaded\n"), done.stderr
