"""
A Qwen3-MoE with real layer sizes, stock and with ovd: training, its losses, and decoding.
Run it with the build's python folder and tests on PYTHONPATH.
"""

import argparse
import functools

import torch
from torch_timing import DEVICE, GPU, medians, serving, trainer

import ovd.torch
from harness.shim import qwen3_moe, train

STOCK, HOOKS, EXPERTS, ALL = "stock", "enable()", '"ovd" experts', "patch() and enable()"
TINY = {"hidden_size": 64, "head_dim": 8, "num_experts": 16, "moe_intermediate_size": 32}
LAYERS, LOSS_STEPS, PROMPT_TOKENS, NEW_TOKENS = 4, 4, 16, 16


def switch(model, contender):
    ovd.torch.disable()
    ovd.torch.unpatch(model)
    model.set_experts_implementation("ovd" if contender == EXPERTS else None)
    if contender in (HOOKS, ALL):
        ovd.torch.enable()
    if contender == ALL:
        ovd.torch.patch(model)


def warm(model, contenders, *works):
    """All at once, so that their compiles overlap."""
    for contender in contenders:
        switch(model, contender)
        for work in works:
            work()
    assert ovd.torch.warm()


def served_by(model, contender, work):
    """What serves the grouped products of one more run. On a GPU, ovd must serve them all."""
    switch(model, contender)
    ovd.torch.stats(reset=True)
    work()
    stats = ovd.torch.stats()["grouped_gemm"]
    assert (contender == STOCK) == (stats["leased"] + stats["stock"] == 0), stats
    assert not (GPU and stats["stock"] + stats["isolated"] + stats["reference"]), stats
    calls = stats["served_by"] | {"aten": stats["stock"]}
    return ", ".join(f"{name} {count}" for name, count in calls.items() if count)


def measure(model, contenders, work, rounds):
    return medians(work, [functools.partial(switch, model, each) for each in contenders], rounds)


def table(title, model, contenders, work, times):
    print(f"\n{title:50} {'ms':>8} {'speed':>6}  grouped_gemm calls")
    for contender, seconds in zip(contenders, times, strict=True):
        calls = served_by(model, contender, work)
        print(f"{contender:50} {seconds * 1e3:8.2f} {times[0] / seconds:6.2f}  {calls}")


def training(model, ids):
    contenders = [STOCK, HOOKS, EXPERTS, ALL]

    def forward_and_backward():
        model(ids, labels=ids).loss.backward()
        model.zero_grad()

    warm(model, [HOOKS, ALL], forward_and_backward)
    # With no learning rate the routing stays as it is, and so does the work.
    works = {"a training step": trainer(model, ids, lr=0), "its two passes": forward_and_backward}
    for name, work in works.items():
        times = measure(model, contenders, work, rounds=3)
        table(f"{name} on {ids.numel()} tokens", model, contenders, work, times)


def losses(model, ids):
    start = {name: value.clone() for name, value in model.state_dict().items()}
    print(
        f"\n{f'the loss over {LOSS_STEPS} steps':50} {'first':>8} {'last':>8}  furthest from stock"
    )
    runs = {}
    for contender in (STOCK, HOOKS, EXPERTS, ALL):
        switch(model, contender)
        run = runs[contender] = train(model, ids, LOSS_STEPS)
        model.load_state_dict(start)
        gap = max(abs(ours - stock) for ours, stock in zip(run, runs[STOCK], strict=True))
        print(f"{contender:50} {run[0]:8.4f} {run[-1]:8.4f}  {gap:.1e}")


def decoding(model, ids):
    # The hook is left out, since stock's decoding never reaches it.
    contenders = [STOCK, EXPERTS, ALL]
    model.eval()

    def generate(batch, tokens):
        prompts = ids.flatten()[: batch * PROMPT_TOKENS].view(batch, -1)
        return lambda: model.generate(
            prompts, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, use_cache=True
        )

    batches = (1, 32)
    warm(model, [ALL], *(generate(batch, 2) for batch in batches))
    for batch in batches:
        # The first token comes from the prompt's pass, whose time is taken off.
        work = generate(batch, 1 + NEW_TOKENS)
        whole, first = (measure(model, contenders, each, 3) for each in (work, generate(batch, 1)))
        times = [(long - short) / NEW_TOKENS for long, short in zip(whole, first, strict=True)]
        table(f"a decoded token, batch {batch}", model, contenders, work, times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which need no GPU")
    tiny = parser.parse_args().tiny
    if not GPU and not tiny:
        print("Qwen3-MoE: skipped, as there is no GPU")
        return
    with serving():
        ovd.torch.register_experts()
        torch.manual_seed(0)
        model = qwen3_moe(DEVICE, 1, **TINY) if tiny else qwen3_moe(DEVICE, LAYERS)
        model.config.use_cache = False
        ids = torch.randint(model.config.vocab_size, (4, 128 if tiny else 4096), device=DEVICE)
        print(f"Qwen3-MoE, bf16, {len(model.model.layers)} layers of {model.config.hidden_size}")
        for part in (training, losses, decoding):
            part(model, ids)


if __name__ == "__main__":
    main()
