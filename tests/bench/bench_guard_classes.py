"""
Tries 225 classes of Liger's and quack's kernels, which are right, and prints each verdict.
Run it with the build's python folder and tests on PYTHONPATH. It fails if a class is denied for
anything but its speed, or gets no verdict.
"""

import argparse
import collections
import functools
import importlib.util
import itertools
import os
import subprocess
import sys
import time

import torch
from torch_timing import DEVICE, GPU, TRITON, serving

import ovd.torch

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
# The leading sizes, and the width.
SIZES = [((1,), 4096), ((37,), 1000), ((2, 500), 2048), ((4096,), 5120), ((3, 100), 14336)]
if not GPU:
    SIZES = [((1,), 64), ((3,), 40), ((2, 3), 16), ((8,), 32), ((2, 2), 48)]


def targets(rows, classes):
    labels = torch.randint(classes, (rows,), device=DEVICE)
    labels[3::7] = -100
    return labels


# Each takes a function that makes an input, one of SIZES and its index, and calls the kernel.
def liger_rms_norm(new, rows, n, index):
    from liger_kernel.ops import LigerRMSNormFunction

    options = (1.0, "gemma", False) if index == 2 else ()
    return LigerRMSNormFunction.apply(new(*rows, n), new(n), 1e-6, *options)


def liger_swiglu(new, rows, n, index):
    from liger_kernel.ops import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(new(*rows, n), new(*rows, n), *[0.5, 2.0] * (index == 2))


def liger_rope(new, rows, n, index):
    from liger_kernel.transformers import liger_rotary_pos_emb

    batch, length = (1, *rows)[-2:]
    heads, kv_heads, size = [(32, 8, 128), (12, 12, 64), (7, 1, 80)][index % 3]
    q, k = (new(batch, length, each, size).transpose(1, 2) for each in (heads, kv_heads))
    angles = 10 * torch.rand(1, length, size // 2, device=DEVICE).repeat(1, 1, 2)
    return liger_rotary_pos_emb(q, k, angles.cos().to(q.dtype), angles.sin().to(q.dtype))


def liger_fused_linear_cross_entropy(new, rows, n, index):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    x = new(*rows, n // 8).flatten(0, -2)
    options = [{}, {"reduction": "sum"}, {"softcap": 30.0}, {}, {"label_smoothing": 0.1}][index]
    weight = new(n + 1, n // 8) * n**-0.5
    return liger_fused_linear_cross_entropy(x, weight, targets(len(x), n), **options)


def quack_rmsnorm(new, rows, n, index):
    from quack import rmsnorm

    options = {"residual": new(*rows, n), "prenorm": True} if index == 2 else {}
    weight = new(n).float() if index == 3 else new(n)
    return rmsnorm(new(*rows, n), weight, **options)


def quack_rmsnorm_fwd(new, rows, n, index):
    from quack.rmsnorm import rmsnorm_fwd

    return rmsnorm_fwd(new(*rows, n).flatten(0, -2), new(n), store_rstd=index == 2)


def quack_softmax(new, rows, n, index):
    from quack import softmax

    return softmax(new(*rows, n).flatten(0, -2))


def quack_cross_entropy(new, rows, n, index):
    from quack import cross_entropy

    x = new(*rows, n).flatten(0, -2)
    # In quack 0.3.11 the backward pass of a mean raises, so a trial rightly denies it.
    reduction = "none" if index == 1 or x.requires_grad else "mean"
    return cross_entropy(x, targets(len(x), n), reduction=reduction, inplace_backward=index == 2)


KERNELS = {
    kernel.__name__.replace("_", ".", 1): kernel
    for kernel in (
        *(liger_rms_norm, liger_swiglu, liger_rope, liger_fused_linear_cross_entropy),
        *(quack_rmsnorm, quack_rmsnorm_fwd, quack_softmax, quack_cross_entropy),
    )
}


def classes(words):
    """Those whose titles have all the words. Every kernel and dtype comes early."""
    can_run = {
        "liger": TRITON and importlib.util.find_spec("liger_kernel"),
        "quack": GPU and importlib.util.find_spec("quack"),
    }
    names = [name for name in KERNELS if can_run[name.partition(".")[0]]]
    for index, dtype, grad, name in itertools.product(range(5), DTYPES, (True, False), names):
        title = f"{name} {dtype} grad={'yes' if grad else 'no'} sizes={index}"
        if not (grad and name.endswith("_fwd")) and all(word in title for word in words):
            yield title, name, DTYPES[dtype], grad, index


def try_class(name, dtype, grad, index, timeout):
    """Gives "proven", or the reason why the kernel did not run."""

    def new(*sizes):
        # Not a leaf, since some kernels write over their inputs.
        return torch.randn(sizes, device=DEVICE, dtype=dtype, requires_grad=grad).clone()

    ovd.torch.stats(reset=True)
    ovd.torch.warm(functools.partial(KERNELS[name], new, *SIZES[index], index), timeout)
    stats = ovd.torch.stats().get(name, {"leased": 0, "reasons": {}})
    return "proven" if stats["leased"] else next(iter(stats["reasons"]), "unguarded")


def run_shard(options):
    first, step = map(int, options.shard.split("/"))
    deadline, shown = time.monotonic() + options.seconds, set()
    with serving(**({} if GPU else {"allow_slower": True})) as daemon:
        ovd.torch.enable()
        for title, *arguments in list(classes(options.words))[first::step]:
            if (start := time.monotonic()) > deadline:
                print(f"untried\t{title}")
                continue
            try:
                verdict = try_class(*arguments, timeout=deadline - start + 10)
            except Exception as error:
                verdict = "raised"
                print(f"  {error!r}")
            print(f"{verdict}\t{title} {SIZES[arguments[-1]]}, {time.monotonic() - start:.1f} s")
            for denial in daemon.ovctl.json("deny", "list"):
                if denial["id"] not in shown:
                    shown.add(denial["id"])
                    print(f"  {title}: {denial['detail']}")
            if verdict == "pending":
                print("  " + "\n  ".join(daemon.log().splitlines()[-2:]))


def run_shards(options):
    """Each has a daemon of its own, since a daemon holds one trial at a time."""
    verdicts, (reader, writer) = collections.Counter(), os.pipe()
    command = [sys.executable, __file__, *sys.argv[1:], "--shard"]
    shards = [
        subprocess.Popen([*command, f"{first}/{options.jobs}"], stdout=writer)
        for first in range(options.jobs)
    ]
    os.close(writer)
    with open(reader) as lines:
        for line in lines:
            print(line, end="")
            if "\t" in line:
                verdicts[line.partition("\t")[0]] += 1
    print(f"{verdicts.total()} classes: {dict(verdicts)}")
    have_failed = [shard.wait() for shard in shards]
    sys.exit(any(have_failed) or bool(verdicts.keys() - {"proven", "slower"}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="that a class's line must have, such as quack")
    parser.add_argument("--jobs", type=int, default=1, help="side by side, which disturbs timings")
    parser.add_argument("--shard", help="I/N: try only every Nth class, from the Ith")
    parser.add_argument("--seconds", type=float, default=3600, help="after which no class starts")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    (run_shard if options.shard else run_shards)(options)


if __name__ == "__main__":
    main()
