"""prenorm_gemm calls over a wire client, checked against numpy in float64."""

import numpy as np

from harness.grouped_gemm import NAN_BYTE
from harness.tensor import TOLERANCE, Tensor, assert_close
from harness.wire import verdict

OP = "prenorm_gemm"
SHIPPED = "prenorm_gemm.cuda"
TF32_TOLERANCE = 1e-3
# What TF32 may lose, as a share of the 2-norm of a sum's terms. It matters where a row cancels.
CANCELLATION = 2.0**-10


def assert_right(a, b, out, sqr_sum, tf32):
    """All four are float64. A kernel that is not `tf32` is held to f32's tolerance."""
    with np.errstate(invalid="ignore", over="ignore"):
        want, squares = a @ b.T, a * a
        terms = np.sqrt(np.where(np.isfinite(want), squares @ (b * b).T, 0).sum(-1))
    tolerance = TF32_TOLERANCE if tf32 else TOLERANCE["f32"]
    assert_close(out, want, tolerance, "out", terms * (CANCELLATION if tf32 else 2.0**-20))
    # Tensor cores truncate each step of a sum, and so lose more of a long one.
    drift = a.shape[1] * 2.0**-27 if tf32 else 0
    assert_close(sqr_sum[:, None], squares.sum(-1)[:, None], TOLERANCE["f32"] + drift, "sqr_sum")


class BlankPrenorm:
    """
    One call, with nothing stored in its tensors. Each other keyword gives an operand other strides
    or an offset: a={"offset": 1}.
    """

    def __init__(self, client, m, n, k, **views):
        def tensor(name, dtype, *sizes):
            view = views.get(name, {})
            return Tensor(client.pooled_buffer, name, dtype, sizes, canary=NAN_BYTE, **view)

        self.client = client
        self.a, self.b = tensor("a", "bf16", m, k), tensor("b", "f32", n, k)
        self.out, self.sqr_sum = tensor("out", "f32", m, n), tensor("sqr_sum", "f32", m)
        self.inputs, self.outputs = (self.a, self.b), (self.out, self.sqr_sum)

    def message(self, **fields):
        tensors = [tensor.message() for tensor in self.inputs + self.outputs]
        return {"op": OP, "tensors": tensors, **fields}

    def serve(self, kernel):
        """Runs the call as it stands, and checks that `kernel` served it."""
        flag, reason = ("reference", "policy") if kernel == "reference" else ("wait", "")
        outcome = self.client.call(run=self.message(**{flag: True}))
        assert verdict(outcome) == (kernel, reason), outcome.detail


class Prenorm(BlankPrenorm):
    """
    One call with seeded inputs, which have NaN in their gaps. With `whole` they are small whole
    numbers, whose sums are exact in TF32 in any order, so that the loss of one term shows.
    """

    def __init__(self, client, m, n, k, whole=False, **views):
        super().__init__(client, m, n, k, **views)
        self.whole, random = whole, np.random.default_rng([m, n, k])
        for tensor in self.inputs:
            if whole:
                tensor.store(random.choice(np.float32([-3, -2, -1, 1, 2, 3]), tensor.sizes))
            else:
                scales = random.uniform(0.5, 4, (tensor.sizes[0], 1)).astype(np.float32)
                tensor.store(random.standard_normal(tensor.sizes, np.float32) * scales)
        self.clear()

    def clear(self):
        for tensor in self.outputs:
            tensor.clear()

    def bits(self):
        return [tensor.bits().tobytes() for tensor in self.outputs]

    def check(self, tf32):
        assert all(tensor.untouched() for tensor in self.inputs), "an input changed"
        assert all(tensor.gaps_untouched() for tensor in self.outputs), "a write missed its output"
        a, b, out, sqr_sum = (tensor.values() for tensor in self.inputs + self.outputs)
        if self.whole:
            np.testing.assert_array_equal(out, a @ b.T)
            np.testing.assert_array_equal(sqr_sum, (a * a).sum(-1))
        else:
            assert_right(a, b, out, sqr_sum, tf32)

    def run_on(self, kernel):
        self.clear()
        self.serve(kernel)
        self.check(tf32=kernel != "reference")

    def assert_steady(self, kernel, runs):
        """The first run is right, and each later one gives its bits."""
        self.run_on(kernel)
        first = self.bits()
        for run in range(1, runs):
            self.clear()
            self.serve(kernel)
            assert self.bits() == first, f"run {run} gave other bits"


def start_compiles(daemon, sizes):
    """Has the daemon compile side by side what calls of each (m, n, k) will need."""
    with daemon.connect() as client:
        for each in sizes:
            client.call(run=BlankPrenorm(client, *each).message())
