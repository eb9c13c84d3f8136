"""The shapes that the manual gives for a model are the ones that it has."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import ovd.torch

DOCS = Path(__file__).parents[2] / "docs"
WIDTH = 64


def build(config=transformers.LlamaConfig, dtype=torch.bfloat16):
    sizes = {"vocab_size": 32, "hidden_size": WIDTH, "intermediate_size": 16, "head_dim": 8}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.AutoModelForCausalLM.from_config(config(**sizes, **heads), dtype=dtype)
    assert ovd.torch.patch(model).patched
    return model


def freeze_norms(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" not in name)
    return model


def train(model, batch=(2, 50)):
    ids = torch.randint(32, batch)
    model(ids, labels=ids).loss.backward()


def train_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        train(build(dtype=torch.float32))


def train_a_hooked_norm():
    ovd.torch.enable()
    x = torch.randn(100, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    torch.nn.RMSNorm(WIDTH, dtype=torch.bfloat16)(x).sum().backward()


def warm(daemon, text):
    (daemon.folder / "list").write_text(text)
    assert daemon.ovctl.json("warm", "list")["reference"] == 0
    return daemon.ovctl("shapes").stdout, work_done(daemon)


def work_done(daemon):
    counters = daemon.connect().counters()
    return counters["compiles"], counters["trials"]


def assert_all_was_warm(daemon, warmed):
    stats = ovd.torch.stats()
    for op in ("rms_norm", "rms_norm_backward"):
        assert stats[op]["leased"] > 0
        assert stats[op]["reasons"] == {}
    assert (daemon.ovctl("shapes").stdout, work_done(daemon)) == warmed


def test_the_list_for_a_llama_leaves_nothing_to_compile_or_try(use, start_daemon, shared_options):
    daemon = use(start_daemon(**shared_options))
    text = re.search(
        r"```\n(# transformers' Llama.*?)```", (DOCS / "guide/fleet.md").read_text(), re.S
    )
    warmed = warm(daemon, text[1].replace("n=4096", f"n={WIDTH}"))

    model = build()
    for batch in ((2, 50), (64, 128)):
        train(model, batch)
    train(freeze_norms(build()))
    for batch in ((1, 21), (3, 300)):
        model.eval().generate(torch.randint(32, batch), max_new_tokens=3, min_new_tokens=3)
    assert_all_was_warm(daemon, warmed)

    classes = daemon.ovctl.json("explain", "rms_norm", f"n={WIDTH}")["classes"]
    called = [row for row in classes if row["calls"]]
    assert {row["shape"]["m"] for row in called} == {1, 4, 32, 128, 1024, 8192}
    assert {row["served_by"] for row in called} == {daemon.shipped}


JOBS = {
    "a patched Llama in bf16": lambda: train(build()),
    "the same with frozen norms": lambda: train(freeze_norms(build())),
    "a patched Llama in f32": train_under_autocast,
    "a patched Gemma in bf16": lambda: train(build(transformers.GemmaConfig)),
    "`nn.RMSNorm` in bf16": train_a_hooked_norm,
}


@pytest.mark.parametrize("job", JOBS)
def test_the_keys_of_each_kind_of_job(use, start_daemon, shared_options, job):
    daemon = use(start_daemon(**shared_options))
    page = (DOCS / "reference/python.md").read_text()
    row = re.search(rf"\| {job}.* \| `(.*)` \| `(.*)` \|", page)
    sizes = f"m=100 n={WIDTH}"
    warmed = warm(daemon, f"rms_norm {sizes} {row[1]}\nrms_norm_backward {sizes} {row[2]}")
    JOBS[job]()
    assert_all_was_warm(daemon, warmed)
