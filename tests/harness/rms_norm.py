"""rms_norm calls over a wire client, checked against numpy in float64."""

import threading

import numpy as np

from harness import MAGIC, stays_true, wait_until
from harness.tensor import TOLERANCE, Tensor, assert_close, rounded


def exact(x, weight=None, eps=1e-6, weight_offset=0):
    """y and rstd, in float64. Only the weight's sum with its offset is in float32."""
    with np.errstate(all="ignore"):
        rstd = 1 / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps)
        factor = 1 if weight is None else np.float32(weight) + np.float32(weight_offset)
        return x * rstd * factor, rstd


class RmsNorm:
    """
    One call with seeded inputs. `weight` and `bias` are a dtype, "same" or None. `memory` is
    "memfd", "device" or "vmm". `views` gives operands other strides, offsets or sizes:
    {"x": {"offset": 1}}. With `magic`, x begins with MAGIC. `in_place` is a word of that attribute;
    an input that is written over is stored again before each run.
    """

    def __init__(
        self,
        client,
        sizes,
        dtype="f32",
        weight="same",
        rstd=True,
        eps=1e-6,
        memory="memfd",
        views=None,
        magic=False,
        out_dtype=None,
        weight_offset=0,
        round_before_weight=False,
        bias=None,
        residual=False,
        in_place="no",
    ):
        self.client, self.eps = client, eps
        self.weight_offset, self.round_before_weight = weight_offset, round_before_weight
        allocate = getattr(client, f"{memory}_buffer")

        def tensor(name, dtype, sizes):
            return Tensor(allocate, name, dtype, **{"sizes": sizes, **(views or {}).get(name, {})})

        def output(name, dtype, source):
            if in_place not in ("yes", source.name):
                return tensor(name, dtype, sizes)
            self.replaced[name] = source
            return source.alias(name)

        self.replaced = {}
        random = np.random.default_rng(list(sizes))
        self.x = tensor("x", dtype, sizes)
        # Rows differ in scale, so that a kernel which mixes them up cannot pass.
        values = random.standard_normal(sizes) * random.uniform(0.5, 8, (*sizes[:-1], 1))
        self.x.store(values)
        if magic:
            self.plant_magic()
        self.weight = None
        if weight:
            self.weight = tensor("weight", dtype if weight == "same" else weight, sizes[-1:])
            self.weight.store(random.uniform(0.25, 1.75, sizes[-1]))
        self.bias = self.residual = self.residual_out = None
        if bias:
            self.bias = tensor("bias", dtype if bias == "same" else bias, sizes[-1:])
            self.bias.store(random.uniform(-1, 1, sizes[-1]))
        if residual:
            self.residual = tensor("residual", dtype, sizes)
            self.residual.store(random.standard_normal(sizes) * 3)
            self.residual_out = output("residual_out", dtype, self.residual)
        self.y = output("y", out_dtype or dtype, self.x)
        self.rstd = tensor("rstd", "f32", sizes[:-1] or (1,)) if rstd else None
        self.inputs = [
            tensor for tensor in (self.x, self.weight, self.bias, self.residual) if tensor
        ]
        self.outputs = [tensor for tensor in (self.y, self.rstd, self.residual_out) if tensor]

    def plant_magic(self):
        values = self.x.stored_values()
        values.flat[0] = MAGIC
        self.x.store(values)

    def copy_inputs(self, other, rows=slice(None)):
        """Takes the inputs of a call with the same operands, or some of its rows."""
        for mine, theirs in zip(self.inputs, other.inputs, strict=True):
            bits = theirs.stored_bits()
            mine.store_bits(bits[rows] if mine in (self.x, self.residual) else bits)

    def message(self, **fields):
        options = {
            "weight_offset": self.weight_offset,
            "round_before_weight": self.round_before_weight,
        }
        scalars = {"eps": self.eps} | {
            name: float(value) for name, value in options.items() if value
        }
        return {
            "op": "rms_norm",
            "tensors": [tensor.message() for tensor in self.inputs + self.outputs],
            "scalars": [{"name": name, "value": value} for name, value in scalars.items()],
            **fields,
        }

    def send(self, timeout=None, **fields):
        """Clears the outputs and sends the request. Returns its id."""
        for tensor in self.outputs:
            source = self.replaced.get(tensor.name)
            tensor.store_bits(source and source.stored_bits())
        return self.client.send(run=self.message(**fields), timeout=timeout)

    def finish(self, request_id):
        """Waits for the outcome, and checks the outputs."""
        outcome = self.client.result(request_id)
        self.check()
        return outcome

    def run(self, **fields):
        return self.finish(self.send(**fields))

    def start_spinning(self, **fields):
        """Sends a call that tests/faulty's spin serves. Returns its id once y is changing."""
        self.plant_magic()
        request_id = self.send(wait=True, **fields)
        wait_until(lambda: not self.y.untouched(), "the kernel to start")
        seen = self.y.raw()
        wait_until(lambda: not np.array_equal(self.y.raw(), seen), "the kernel to spin")
        return request_id

    def assert_settled(self):
        seen = self.y.raw()
        stays_true(lambda: np.array_equal(self.y.raw(), seen), "nothing writes to y")

    def check(self):
        h, weight = self.x.stored_values(), self.weight and self.weight.stored_values()
        if self.residual:
            h = np.float64(rounded(h + self.residual.stored_values(), self.x.dtype))
            assert np.array_equal(self.residual_out.values(), h), "residual_out is wrong"
        y, rstd = exact(h, weight, self.eps, self.weight_offset)
        bound = 2 * TOLERANCE[self.x.dtype] if self.round_before_weight else TOLERANCE[self.y.dtype]
        floor = 0
        if self.bias:
            # The bias may cancel the product, whose own error stays.
            lost = bound if self.round_before_weight else TOLERANCE["f32"]
            y, floor = y + self.bias.stored_values(), lost * np.linalg.norm(y, axis=-1)
        assert_close(self.y.values(), y, bound, "y", floor)
        if self.rstd:
            assert_close(self.rstd.values().reshape(rstd.shape), rstd, TOLERANCE["f32"], "rstd")
        kept = [tensor for tensor in self.inputs if tensor not in self.replaced.values()]
        assert all(tensor.untouched() for tensor in kept), "an input changed"
        assert all(tensor.gaps_untouched() for tensor in self.outputs), "a write missed its tensor"


class Bystander:
    """Another client, which makes checked calls for as long as the `with` block lasts."""

    def __init__(self, daemon, sizes=(64, 64), **fields):
        self.call, self.fields = RmsNorm(daemon.connect(), sizes), fields
        self.outcomes, self.error = [], None
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._work)

    def _work(self):
        try:
            while not self.stop.wait(0.005):
                self.outcomes.append(self.call.run(**self.fields))
        except Exception as error:
            self.error = error

    def __enter__(self):
        self.outcomes.append(self.call.run(wait=True, **self.fields))
        self.thread.start()
        return self

    def __exit__(self, failure, *_):
        self.stop.set()
        self.thread.join()
        if self.error:
            raise self.error
        if not failure:
            self.outcomes.append(self.call.run(**self.fields))
