"""
Random calls of each op, as messages with no buffers. A compile costs far more than a trial, so they
come in families: endless calls that differ in class, but share a few variants.

`most` bounds the elements of a tensor. `awkward` allows what only the most general kernels take.
Most calls are small, since a trial takes longer with more tokens, up to a few hundred.
"""

import math

from harness.grouped_gemm import FORMS, TOKENS, BlankGemm
from harness.prenorm_gemm import BlankPrenorm
from harness.wire import Buffer

FLOATS = ("f32", "f16", "bf16", "bf16")
ITEM_BYTES = {"f32": 4, "f16": 2, "bf16": 2}
MODEL_WIDTHS = (128, 512, 1536, 2048, 2880, 4096, 5120, 7168, 8192, 16384)
SMALL_ELEMENTS = 1 << 20
FEW_TOKENS, MOST_TOKENS = 64, 1 << 17
ROW, COLUMN = "row", "column"


class NoMemory:
    """Stands in for a client in laying out a call's tensors."""

    @staticmethod
    def pooled_buffer(size):
        return Buffer(0, size, None)


def spread(chance, most):
    """A size from 1 up, as likely in any octave as in another."""
    return round(max(most, 1) ** chance.random())


def token_count(chance, width, most, share):
    """That share of the counts are over FEW_TOKENS, and a tenth of those are as large as may be."""
    draw, small = chance.random(), min(most, SMALL_ELEMENTS) // width
    if draw < share / 10:
        return max(min(MOST_TOKENS, most // width) // spread(chance, 8), 1)
    if draw < share and small > FEW_TOKENS:
        return FEW_TOKENS * spread(chance, small // FEW_TOKENS) + spread(chance, FEW_TOKENS)
    return spread(chance, min(FEW_TOKENS, max(small, 8)))


def row_length(chance, most, awkward):
    usual = [chance.choice(MODEL_WIDTHS), 8 * spread(chance, 4096)]
    odd = [spread(chance, 8192), spread(chance, 600_000)]
    return min(chance.choice(usual + odd * awkward), most // 16)


def leading_sizes(chance, m):
    """One to three sizes whose product is m."""
    outer = math.gcd(m, chance.choice([1, 6, 60]))
    return chance.choice([[m], [m], [outer, m // outer], [outer, 1, m // outer]])


def row_tensors(chance, operands, m, n, sliced, misaligned):
    """
    Gives each operand's message, by name. An operand is a name, a dtype or None to leave it out,
    and whether it has "rows", is a "vector" of n, or is a "column" with a value for each row.
    """
    leading = leading_sizes(chance, m)
    lead_bytes = chance.choice([2, 4, 8]) if misaligned else 0
    tensors = {}
    for name, dtype, kind in operands:
        if not dtype:
            continue
        sizes = {"rows": [*leading, n], "vector": [n], "column": leading}[kind]
        tensors[name] = {"name": name, "dtype": f"DTYPE_{dtype.upper()}", "sizes": sizes}
        if kind == "rows" and lead_bytes:
            tensors[name]["offset"] = max(lead_bytes, ITEM_BYTES[dtype])
        if name in sliced:
            stride = n + 8 * spread(chance, 16)
            steps = [stride * math.prod(leading[i + 1 :]) for i in range(len(leading))]
            tensors[name]["strides"] = [*steps, 1]
    return tensors


def message(op, tensors, **scalars):
    scalars = [{"name": name, "value": value} for name, value in scalars.items()]
    return {"op": op, "tensors": list(tensors.values()), "scalars": scalars}


def rms_norm(chance, most, awkward):
    n, dtype = row_length(chance, most, awkward), chance.choice(FLOATS)
    out_dtype, weight = chance.choice([dtype, dtype, "f32"]), chance.choice([dtype, "f32", None])
    bias, residual = chance.choice([None, None, dtype, "f32"]), chance.choice([None, dtype])
    has_offset, rounds = weight and chance.random() < 0.4, chance.choice([0, 1])
    sliced = chance.choice([(), (), ("x", "y"), ("x", "residual") if awkward else ("x",)])
    misaligned = awkward and chance.random() < 0.2
    while True:
        operands = [
            ("x", dtype, "rows"),
            ("weight", weight, "vector"),
            ("bias", bias, "vector"),
            ("residual", residual, "rows"),
            ("y", out_dtype, "rows"),
            ("rstd", chance.choice(["f32", None]), "column"),
            ("residual_out", residual, "rows"),
        ]
        m = token_count(chance, n, most, 0.033)
        tensors = row_tensors(chance, operands, m, n, sliced, misaligned)
        for source, output in (("x", "y"), ("residual", "residual_out")):
            if (
                output in tensors
                and chance.random() < 0.4
                and (output != "y" or out_dtype == dtype)
            ):
                tensors[output] = tensors[source] | {"name": output, "same_as": source}
        yield message(
            "rms_norm",
            tensors,
            eps=chance.choice([1e-6, 1e-6, 1e-5, 1e-12, 1e-2, 0]),
            weight_offset=chance.choice([1, -0.375]) if has_offset else 0,
            round_before_weight=rounds,
        )


def rms_norm_backward(chance, most, awkward):
    n, dtype = row_length(chance, most, awkward), chance.choice(FLOATS)
    weight, dweight = (chance.choice([dtype, dtype, "f32", None]) for _ in range(2))
    operands = [
        ("dy", chance.choice([dtype, dtype, "f32"]), "rows"),
        ("x", dtype, "rows"),
        ("rstd", "f32", "column"),
        ("weight", weight, "vector"),
        ("dresidual", chance.choice([None, dtype]), "rows"),
        ("dx", None if dweight and chance.random() < 0.15 else dtype, "rows"),
        ("dweight", dweight, "vector"),
        ("dbias", chance.choice([None, None, dtype, "f32"]), "vector"),
    ]
    has_offset = weight and chance.random() < 0.4
    sliced = chance.choice([(), (), ("dy",), ("dy", "x", "dresidual", "dx")])
    misaligned = awkward and chance.random() < 0.3
    while True:
        # Few of the small calls are of a new class.
        m = token_count(chance, n, most, 0.01)
        tensors = row_tensors(chance, operands, m, n, sliced, misaligned)
        offset = chance.choice([1, -0.375]) if has_offset else 0
        yield message("rms_norm_backward", tensors, weight_offset=offset)


def gemm_options(chance, awkward):
    """Keywords of BlankGemm. Unless they are awkward, TMA can read a and b."""
    form, dtype = chance.choice([*FORMS, "m", "k"]), chance.choice(["bf16", "f16", "e4m3"])
    layouts = [chance.choice([ROW, COLUMN, *["strided"] * awkward]) for _ in range(2)]
    if not awkward and dtype == "e4m3":
        layouts = [ROW, COLUMN]
    elif not awkward and form == "k":
        layouts = [COLUMN, ROW]
    options = {
        "form": form,
        "dtype": dtype,
        "layouts": (*layouts, chance.choice([ROW, ROW, ROW, COLUMN, "strided"])),
        "aligned": not awkward or chance.random() < 0.5,
    }
    if dtype == "e4m3":
        options["scaling"] = "row" if form == "n" else chance.choice(["row", "block"])
    return options | chance.choice([{}, {}, {"out_dtype": "f32"}, {"accumulate": True}])


def grouped_gemm(chance, most, awkward):
    options = gemm_options(chance, awkward)
    # Each of these would be another variant, if it varied within the family.
    least_n, most_n = chance.choice([(0, 112), (128, 512), (128, 512)])
    is_n_odd, fewest_tokens = chance.random() < 0.4, chance.choice([1, 2, 2, 2])
    model_share = chance.choice([0.03, 0, 0, 0, 0])
    while True:
        if chance.random() < model_share:
            sizes = {letter: chance.choice(MODEL_WIDTHS[1:6]) for letter in "mnk"}
            tokens, groups, limit = 256 * spread(chance, 64), spread(chance, 64), most
        else:
            sizes = {letter: 1 + spread(chance, 1024) for letter in "mk"}
            n = least_n + spread(chance, most_n)
            sizes["n"] = n + -n % 16 + is_n_odd * chance.choice([-1, -3, -13])
            tokens = spread(chance, 4096 if chance.random() < 0.11 else FEW_TOKENS)
            groups = spread(chance, chance.choice([16, 16, 300]))
            limit = min(most, SMALL_ELEMENTS)
        sizes[TOKENS[options["form"]]] = max(tokens, fewest_tokens)
        layouts = [chance.choice([ROW, COLUMN]) for _ in range(2)]
        call = BlankGemm(NoMemory, groups=groups, scale_layouts=layouts, **sizes, **options)
        if max(math.prod(tensor.sizes) for tensor in (call.a, call.b, call.out)) <= limit:
            yield call.message()


def prenorm_gemm(chance, most, awkward):
    n = chance.choice([24, spread(chance, 128)])
    while True:
        k = min(chance.choice([7168, 28672, *[8 * spread(chance, 4096)] * 4]), most // 128)
        views = {name: {"strides": (k + chance.choice([0, 0, 24]), 1)} for name in "ab"}
        if awkward:
            views["out"] = {"strides": chance.choice([(n + 3, 1), (2 * n, 2)])}
        m = token_count(chance, max(k, n), most, 0.06)
        yield BlankPrenorm(NoMemory, m, n, k, **views).message()


FAMILIES = {
    each.__name__: each for each in (rms_norm, rms_norm_backward, grouped_gemm, prenorm_gemm)
}
