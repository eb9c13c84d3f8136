"""Trials of the shipped overrides on random shapes, of which no two share a class."""

import collections
import math
import random
import time

from harness import wait_until
from harness.grouped_gemm import BlankGemm
from harness.tensor import Tensor
from harness.wire import Buffer

ROW, COLUMN = "row", "column"
GEMM_FAMILIES = (
    {"form": "m", "layouts": (ROW, COLUMN, ROW)},
    {"form": "m", "dtype": "f16", "aligned": False},
    {"form": "k", "layouts": (COLUMN, ROW, ROW), "accumulate": True},
    {"form": "n", "dtype": "f16"},
    {"form": "batched", "layouts": (COLUMN, COLUMN, COLUMN), "out_dtype": "f32"},
    {"form": "masked", "layouts": (ROW, COLUMN, ROW)},
    {"form": "m", "dtype": "e4m3", "layouts": (ROW, COLUMN, ROW)},
    {"form": "k", "dtype": "e4m3", "layouts": (ROW, COLUMN, ROW), "accumulate": True},
    {"form": "n", "dtype": "e4m3", "layouts": (ROW, COLUMN, ROW), "out_dtype": "f32"},
)


def spread(chance, most):
    """A size from 1 up, as likely in any octave as in another."""
    return round(most ** chance.random())


class Arena:
    """Stands in for a client in laying out one call's tensors, in a buffer that nobody reads."""

    def __init__(self):
        self.size = 0

    def pooled_buffer(self, size):
        start, self.size = self.size, self.size + size + -size % 256
        return Buffer(0, size, None, start)


def rms_norm_family(chance, count, most):
    """Calls that need two variants at most, with `most` rows and columns at most."""
    grain = chance.choice([8, 8, 1])
    n, dtype = grain * spread(chance, most // grain), chance.choice(["f32", "f16", "bf16"])
    weight, calls = chance.choice([dtype, "f32", None]), {}
    out_dtype = chance.choice([dtype, dtype, "f32"])
    bias, residual = chance.choice([None, None, dtype, "f32"]), chance.random() < 0.5
    in_place = out_dtype == dtype and chance.random() < 0.5
    options = {
        "weight_offset": chance.choice([0, 0, 1, -0.375]) if weight else 0,
        "round_before_weight": chance.choice([0, 1]),
    }
    scalars = [{"name": name, "value": value} for name, value in options.items()]
    while len(calls) < count:
        m, gap, rstd = spread(chance, most), chance.choice([0, 24]), chance.random() < 0.5
        arena = Arena()
        operands = [("x", dtype, [m, n], [n + gap, 1]), ("y", out_dtype, [m, n])]
        operands += [("weight", weight, [n])] * bool(weight) + [("rstd", "f32", [m])] * rstd
        operands += [("bias", bias, [n])] * bool(bias)
        operands += [("residual", dtype, [m, n]), ("residual_out", dtype, [m, n])] * residual
        tensors = [Tensor(arena.pooled_buffer, *operand).message() for operand in operands]
        for output in ([1, -1] if residual else [1]) * in_place:
            tensors[output] = tensors[output - 1] | {"name": tensors[output]["name"]}
        shape_class = math.ceil(math.log2(m)), gap and m > 1, rstd
        calls[shape_class] = arena.size, {"op": "rms_norm", "tensors": tensors, "scalars": scalars}
    return (n, dtype, weight), list(calls.values())


def rms_norm_families(families, each, most):
    chance, found = random.Random(1), {}
    while len(found) < families:
        found.update([rms_norm_family(chance, each, most)])
    return list(found.values())


def gemm_families(each):
    """Each needs four variants of an override at most."""
    chance = random.Random(2)

    def call(options):
        arena, sizes = (
            Arena(),
            {letter: 16 * spread(chance, 96) - chance.randrange(16) for letter in "mnk"},
        )
        message = BlankGemm(arena, groups=spread(chance, 32), **sizes, **options).message()
        return arena.size, message

    return [[call(options) for _ in range(each)] for options in GEMM_FAMILIES]


def sweep(daemons, families, timeout):
    """
    Deals the families out to the daemons. Checks that each call had a trial, and passed it. Gives
    the names of the overrides that served.
    """
    start, clients, runs = time.monotonic(), [daemon.connect() for daemon in daemons], []
    for i, client in enumerate(clients):
        calls = [call for family in families[i :: len(clients)] for call in family]
        room = {"kind": "BUFFER_DEVICE", "size": max(size for size, _ in calls)}
        buffer = client.call(add_buffer=room).id
        for _, message in calls:
            tensors = [tensor | {"buffer": buffer} for tensor in message["tensors"]]
            runs.append((client, message | {"tensors": tensors}))

    # The first pass waits for nothing, so that the compiles overlap and the trials queue up.
    for client, run in runs:
        client.call(run=run)

    def idle():
        return not any(s.compiling or s.on_trial for s in (client.status() for client in clients))

    wait_until(idle, "the trials", timeout)
    outcomes = [client.call(run=run | {"wait": True}) for client, run in runs]
    served = collections.Counter(outcome.reason or outcome.served_by for outcome in outcomes)
    counts = sum((collections.Counter(c.counters()) for c in clients), collections.Counter())
    print(
        f"{len(runs)} shapes, {counts['trials']} trials and {counts['compiles']} compiles "
        f"in {time.monotonic() - start:.0f} s: {dict(served)}"
    )
    assert [f"{d.reason}: {d.detail}: {d.shape}" for c in clients for d in c.denials()] == []
    assert [outcome.detail for outcome in outcomes if outcome.served_by == "reference"] == []
    assert counts["trials"] >= len(runs)
    return {outcome.served_by for outcome in outcomes}
