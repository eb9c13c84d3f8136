"""Models whose norms are patched or hooked, against stock. Name parts to run only those."""

import copy
import sys
import warnings

import torch
import transformers
from torch_timing import DEVICE, GPU, medians, serving

import ovd.torch

WIDTH, BATCH, TOKENS = (1024, 8, 512) if GPU else (128, 2, 32)
ROUNDS = 60 if GPU else 9


def report(name, stock, ours):
    """Each is a function that sets things up, and returns the work to time."""
    assert ovd.torch.warm(ours())
    ovd.torch.stats(reset=True)
    chosen = []
    switches = [lambda each=each: chosen.append(each()) for each in (stock, ours)]
    without, with_ovd = medians(lambda: chosen[-1](), switches, ROUNDS, calls=3)
    leased = ovd.torch.stats()["rms_norm"]["leased"]
    print(f"{name:44} stock {1e3 * without:7.2f} ms, ovd {1e3 * with_ovd:7.2f} ms, {leased} leased")


def patched(stock):
    model = copy.deepcopy(stock)
    assert ovd.torch.patch(model).patched
    return model


def training(model, **options):
    ids = torch.randint(model.config.vocab_size, (BATCH, TOKENS), device=DEVICE)
    return lambda: lambda: model(ids, labels=ids, **options).loss.backward()


def compiled():
    """Each layer is compiled by itself, so that one graph serves them all."""
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=8,
        num_attention_heads=WIDTH // 64,
    )
    with torch.device(DEVICE):
        stock = transformers.LlamaForCausalLM(config).bfloat16()
    models = (stock, patched(stock))
    for layer in (layer for model in models for layer in model.model.layers):
        layer.compile(fullgraph=True)
    # The last norm is in no layer, and would be served.
    ovd.torch.unpatch(models[1].model.norm)
    report("compiled Llama, a step", *(training(each, use_cache=False) for each in models))


def t5():
    config = transformers.T5Config(
        vocab_size=1024, d_model=WIDTH, d_ff=4 * WIDTH, num_layers=4, decoder_start_token_id=0
    )
    with torch.device(DEVICE):
        stock = transformers.T5ForConditionalGeneration(config).bfloat16()
    report("eager T5, a step", training(stock), training(patched(stock)))


def autocast():
    warnings.filterwarnings("ignore", "Mismatch dtype")
    with torch.device(DEVICE):
        stock = torch.nn.Sequential(*(torch.nn.RMSNorm(4 * WIDTH) for _ in range(16)))
        x = torch.randn(BATCH * TOKENS, 4 * WIDTH, dtype=torch.bfloat16, requires_grad=True)

    def using(switch, model):
        def step():
            with torch.autocast(DEVICE, torch.bfloat16):
                model(x).sum().backward()

        return lambda: switch() or step

    plain = using(ovd.torch.disable, stock)
    report("16 nn.RMSNorm under autocast, enable()", plain, using(ovd.torch.enable, stock))
    report("16 nn.RMSNorm under autocast, patch()", plain, using(ovd.torch.disable, patched(stock)))


def main():
    parts = {part.__name__: part for part in (compiled, t5, autocast)}
    with serving(first_call="wait"):
        for name in sys.argv[1:] or parts:
            parts[name]()


if __name__ == "__main__":
    main()
