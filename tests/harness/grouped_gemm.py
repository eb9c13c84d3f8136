"""grouped_gemm calls over a wire client, checked against numpy in float64."""

import itertools

import numpy as np
import pytest

from harness import hopper, wait_until
from harness.scales import BLOCK, scale_parts, scale_sizes, scaled, usual_scaling
from harness.tensor import STORAGE, TOLERANCE, Tensor, assert_close, to_bits
from harness.wire import verdict

PORTABLE, HOPPER = "grouped_gemm.portable", "grouped_gemm.hopper"
# Values for a test's `kernel` parameter, with the GPUs that they need.
GPU_MARKS = {"portable": pytest.mark.gpu, "hopper": pytest.mark.gpu(sm=90)}
OVERRIDES = [pytest.param(kernel, marks=mark) for kernel, mark in GPU_MARKS.items()]
FORMS = ("m", "k", "n", "batched", "masked")
# The dimension that grows with the number of tokens, and that `offs` or `counts` divides.
TOKENS = {"m": "m", "k": "k", "n": "n", "batched": "m", "masked": "m"}
DIMENSIONS = {
    "m": {"a": "mk", "b": "gkn", "offs": "g", "out": "mn"},
    "k": {"a": "mk", "b": "kn", "offs": "g", "out": "gmn"},
    "n": {"a": "gmk", "b": "kn", "offs": "g", "out": "mn"},
    "batched": {"a": "gmk", "b": "gkn", "out": "gmn"},
    "masked": {"a": "gmk", "b": "gkn", "counts": "g", "out": "gmn"},
}
# NaN in every dtype, so that a stray read shows even if it is multiplied by zero.
NAN_BYTE = 0xFF
# Small in every dtype, so that a stray addition is not rounded away.
SMALL_BYTE = 0x3C
LEAD_ELEMENTS = 64
# What fp32 sums may lose, as a share of the operands' norms. It matters where a row cancels.
CANCELLATION = 2.0**-22
# The same for FP8 tensor cores, which keep 14 bits, as a share of what a row would usually come to.
FP8_CANCELLATION = 2.0**-8


def override_of(kernel):
    """What a policy calls it."""
    return kernel if kernel == "reference" else f"grouped_gemm.{kernel}"


def awkward_bounds(random, form, groups, size):
    """Offsets or counts that make empty, tiny and skewed groups, and leave some tokens over."""
    if form == "masked":
        counts = [size, 0, min(size, 1), *random.integers(0, size + 1, groups)]
        return random.permutation(counts[:groups])
    sizes = (random.dirichlet(np.full(groups + 1, 0.7)) * size).astype(int)[:groups]
    if groups > 3:
        sizes[:2] = 0, min(sizes[0] + sizes[1], 1)
    return np.cumsum(random.permutation(sizes))


def products(form, bounds, a_sizes, b_sizes, scaling=None):
    """For each group, the indices of its parts of a, b and out. `bounds` is clamped here."""
    every = slice(None)
    if form in ("batched", "masked"):
        for g in range(a_sizes[0]):
            rows = every if form == "batched" else slice(max(int(bounds[g]), 0))
            yield (g, rows), (g,), (g, rows)
        return
    size = {"m": a_sizes[0], "k": b_sizes[0], "n": b_sizes[-1]}[form]
    ends = np.minimum(np.maximum.accumulate([0, *bounds]), size)
    if (form, scaling) == ("k", "block"):
        ends -= ends % BLOCK
    for g, part in enumerate(itertools.starmap(slice, itertools.pairwise(ends))):
        yield {
            "m": ((part,), (g,), (part,)),
            "k": ((every, part), (part,), (g,)),
            "n": ((g,), (every, part), (every, part)),
        }[form]


def exact(form, a, b, bounds, out_sizes, scales=()):
    """
    The products in float64, with zeros elsewhere; which elements belong to a group; and the error
    that each row is allowed for cancellation. `scales` are the values of scale_a and scale_b.
    """
    out, covered = np.zeros(out_sizes), np.zeros(out_sizes, bool)
    floor = np.zeros((*out_sizes[:-1], 1))
    scaling = scales and ("block" if scales[0].ndim == a.ndim else "row")
    for g, (in_a, in_b, in_out) in enumerate(products(form, bounds, a.shape, b.shape, scaling)):
        left, right, share = a[in_a], b[in_b], CANCELLATION
        with np.errstate(invalid="ignore"):
            if scaling:
                of_a, of_b = scale_parts(form, scaling, g, in_a, in_b, *out_sizes[-2:])
                left, right = scaled(form, left, right, scales[0][of_a], scales[1][of_b])
                share = FP8_CANCELLATION / max(len(right), 1) ** 0.5
            out[in_out] = left @ right
        covered[in_out] = True
        left, right = (np.where(np.isfinite(part), part, 0) for part in (left, right))
        rows = () if form == "n" else in_out
        floor[rows] += share * np.linalg.norm(left, axis=-1, keepdims=True) * np.linalg.norm(right)
    return out, covered, floor[..., 0]


def strides_of(sizes, layout, multiple):
    """Strides that are not 1 are padded to `multiple` elements."""
    order = [-2, -1, -3] if layout == "column" and len(sizes) > 1 else [-1, -2, -3]
    strides, step = [0] * len(sizes), 2 if layout == "strided" else 1
    for dimension in order[: len(sizes)]:
        strides[dimension] = step
        step *= max(sizes[dimension], 1)
        step += -step % multiple
    return strides


class BlankGemm:
    """
    The tensors of one call, with nothing stored in them. `groups` is their number, or the values
    of `offs` or `counts`. `layouts` gives "row", "column" or "strided" for a, b and out. Unless
    it is `aligned` to 16 bytes, a tensor starts at an odd element and has no padding. `memory` and
    `views` are as for RmsNorm, and `memory` may also be "pooled". With e4m3, `scaling` is "row"
    or "block", by default as in ovctl, and `scale_layouts` are those of scale_a and scale_b.
    """

    def __init__(
        self,
        client,
        form="m",
        groups=5,
        m=139,
        n=75,
        k=107,
        dtype="bf16",
        out_dtype=None,
        accumulate=False,
        layouts=("row", "row", "row"),
        aligned=True,
        memory="pooled",
        views=None,
        scaling=None,
        scale_layouts=("row", "row"),
    ):
        self.client, self.form, self.accumulate = client, form, accumulate
        self.given_bounds = None if isinstance(groups, int) else groups
        count = groups if self.given_bounds is None else len(groups)
        self.sizes = {"g": count, "m": m, "n": n, "k": k}
        allocate = getattr(client, f"{memory}_buffer")

        def tensor(name, dtype, canary, layout="row", sizes=None):
            sizes = sizes or [self.sizes[letter] for letter in DIMENSIONS[form][name]]
            multiple = 16 // STORAGE[dtype]().itemsize if aligned else 1
            view = {
                "strides": strides_of(sizes, layout, multiple),
                "offset": LEAD_ELEMENTS + (not aligned),
                **(views or {}).get(name, {}),
            }
            return Tensor(allocate, name, dtype, sizes, canary=canary, **view)

        self.a = tensor("a", dtype, NAN_BYTE, layouts[0])
        self.b = tensor("b", dtype, NAN_BYTE, layouts[1])
        self.bounds = None
        if form != "batched":
            self.bounds = tensor("counts" if form == "masked" else "offs", "i32", SMALL_BYTE)
        out_dtype = out_dtype or ("f32" if accumulate else "bf16" if dtype == "e4m3" else dtype)
        self.out = tensor("out", out_dtype, SMALL_BYTE, layouts[2])
        self.scaling, self.scales = None, []
        if dtype == "e4m3":
            self.scaling = scaling or usual_scaling(form)
            of_a, of_b = scale_sizes(form, self.scaling, **self.sizes)
            self.scale_a = tensor("scale_a", "f32", NAN_BYTE, scale_layouts[0], of_a)
            self.scale_b = tensor("scale_b", "f32", NAN_BYTE, scale_layouts[1], of_b)
            self.scales = [self.scale_a, self.scale_b]
        self.inputs = [tensor for tensor in (self.a, self.b, self.bounds, *self.scales) if tensor]

    def message(self, **fields):
        return {
            "op": "grouped_gemm",
            "tensors": [tensor.message() for tensor in (*self.inputs, self.out)],
            "scalars": [{"name": "accumulate", "value": 1}] if self.accumulate else [],
            **fields,
        }

    def why_declined(self, kernel):
        """Words from the reason that this override should give for declining the call, or None."""
        if kernel.startswith("hopper"):
            return hopper.why_declined(self)
        if self.a.dtype == "f32":
            return "not bf16, f16 or e4m3"
        return "out is empty" if 0 in self.out.sizes else None

    def serve(self, kernel):
        """
        Runs the call as it stands. `kernel` is "reference", or the only override that the daemon
        may use, without its op. Checks that it took the call, or declined it just as it should.
        """
        flag = "reference" if kernel == "reference" else "wait"
        outcome = self.client.call(run=self.message(**{flag: True}))
        if kernel == "reference":
            assert verdict(outcome) == ("reference", "policy")
        elif why := self.why_declined(kernel):
            assert verdict(outcome) == ("reference", "unsupported"), outcome.detail
            assert why in outcome.detail
        else:
            assert verdict(outcome) == (override_of(kernel), ""), outcome.detail


class GroupedGemm(BlankGemm):
    """
    One call with seeded inputs, which hold NaN wherever no group should read them. With `whole`
    they are small whole numbers, whose sums are exact in fp32 in any order.
    """

    def __init__(self, client, whole=False, **options):
        super().__init__(client, **options)
        random = np.random.default_rng(list(self.sizes.values()))

        def sample(tensor):
            if tensor in self.scales:
                sizes = tensor.sizes
                return 2.0 ** (
                    random.integers(-1, 2, sizes) if whole else random.uniform(-6, -2, sizes)
                )
            values = 2 * random.standard_normal(tensor.sizes, np.float32)
            if tensor.dtype == "e4m3":
                return np.rint(values) if whole else 16 * values
            return np.rint(4 * values) if whole else values

        bounds = self.given_bounds
        if self.bounds:
            if bounds is None:
                tokens = self.sizes[TOKENS[self.form]]
                bounds = awkward_bounds(random, self.form, self.sizes["g"], tokens)
            self.bounds.store(bounds)

        for tensor, spare in self.unread(bounds).items():
            values = sample(tensor)
            if 0 not in tensor.strides:
                values[spare] = np.nan
            tensor.store(values)

        if self.accumulate:
            self.start = to_bits(8 * sample(self.out), "f32")
        elif self.form == "masked":
            # Any bits at all, since a NaN's payload would not survive a conversion.
            storage = STORAGE[self.out.dtype]
            self.start = random.integers(0, np.iinfo(storage).max, self.out.sizes, storage)
        else:
            self.start = to_bits(np.nan, self.out.dtype)
        self.reset()

    def unread(self, bounds):
        """For a, b and their scales, which elements no group should read."""
        unread = {tensor: np.ones(tensor.sizes, bool) for tensor in (self.a, self.b, *self.scales)}
        parts = products(self.form, bounds, self.a.sizes, self.b.sizes, self.scaling)
        for g, (in_a, in_b, _) in enumerate(parts):
            if unread[self.a][in_a].size and unread[self.b][in_b].size:
                read = [in_a, in_b]
                if self.scaling:
                    m, n = self.out.sizes[-2:]
                    read += scale_parts(self.form, self.scaling, g, in_a, in_b, m, n)
                for spare, part in zip(unread.values(), read, strict=True):
                    spare[part] = False
        return unread

    def alias_a_to_b(self):
        """Makes a column-major `a` the transpose of `b`, in the same memory."""
        self.a.buffer, self.a.stored = self.b.buffer, self.b.stored

    def reset(self):
        self.out.store_bits(self.start)

    def send(self, timeout=None, **fields):
        """Sends the request with `out` as it stands. Returns its id."""
        return self.client.send(run=self.message(**fields), timeout=timeout)

    def finish(self, request_id):
        """Waits for the outcome, and checks the output."""
        outcome = self.client.result(request_id)
        self.check()
        return outcome

    def run(self, **fields):
        self.reset()
        return self.finish(self.send(**fields))

    def run_on(self, kernel):
        self.reset()
        self.serve(kernel)
        self.check()

    def run_without_declining(self, kernel):
        assert not self.why_declined(kernel)
        self.run_on(kernel)

    def wait_until_spinning(self):
        """For tests/faulty's gemm_spin, where it writes straight to the client's memory."""
        for _ in range(2):
            seen = self.out.raw()
            wait_until(lambda seen=seen: (self.out.raw() != seen).any(), "the kernel to spin")

    def expected(self, times=1):
        """What `exact` gives, after the call has been made that many times."""
        bounds = self.bounds and self.bounds.values()
        a, b = self.a.values(), self.b.values()
        scales = [scale.values() for scale in self.scales]
        want, covered, floor = exact(self.form, a, b, bounds, self.out.sizes, scales)
        if self.accumulate:
            want = times * want + self.start.view(np.float32)
        return want, covered, floor

    def check(self, times=1):
        assert all(tensor.untouched() for tensor in self.inputs), "an input changed"
        assert self.out.gaps_untouched(), "a write missed out"
        want, covered, floor = self.expected(times)
        got = self.out.values()
        if self.accumulate or self.form == "masked":
            kept = self.out.bits()[~covered] == self.start[~covered]
            assert kept.all(), "out changed outside the groups"
        else:
            assert not got[~covered].any(), "out is not zero past the last offset"
        got[~covered] = want[~covered] = 0
        assert_close(got, want, TOLERANCE[self.a.dtype], "out", floor)


def case(name, **options):
    """A value for a test's `case` parameter: keywords of BlankGemm."""
    return pytest.param(options, id=name)


def cases(*values):
    return pytest.mark.parametrize("case", values)


def start_compiles(daemon, cases):
    """Has the daemon compile side by side what those keywords of BlankGemm will need."""
    with daemon.connect() as client:
        for options in cases:
            client.call(run=BlankGemm(client, **options).message())
