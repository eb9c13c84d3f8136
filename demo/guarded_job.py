"""A job with a guarded kernel, which is wrong unless its width is a multiple of its tile."""

import sys

import torch

import ovd.torch

TILE = 256


def plain_swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate) * up


@ovd.torch.guard(reference=plain_swiglu, name="demo.swiglu")
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = torch.zeros_like(gate)
    for tile in range(gate.shape[-1] // TILE):
        columns = slice(tile * TILE, (tile + 1) * TILE)
        out[:, columns] = gate[:, columns] * gate[:, columns].sigmoid() * up[:, columns]
    return out


def try_width(width: int, device: str) -> None:
    gate, up = torch.randn(2, 64, width, device=device)
    ovd.torch.warm(lambda: swiglu(gate, up))
    ovd.torch.stats(reset=True)
    exact = plain_swiglu(gate.double(), up.double())
    torch.testing.assert_close(swiglu(gate, up), exact.float())
    counts = ovd.torch.stats()["demo.swiglu"]
    if counts["leased"]:
        print(f"n={width}: demo.swiglu answered, and was right")
    else:
        print(f"n={width}: the reference answered ({', '.join(counts['reasons'])}), and was right")


if __name__ == "__main__":
    for width in (1024, 1000):
        try_width(width, sys.argv[1])
