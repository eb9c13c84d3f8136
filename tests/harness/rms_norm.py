"""rms_norm calls over a wire client, checked against numpy in float64."""

import threading

import numpy as np

from harness import MAGIC, stays_true, wait_until
from harness.tensor import TOLERANCE, Tensor, assert_close


def exact(x, weight=None, eps=1e-6, weight_offset=0):
    """y and rstd, in float64. Only the weight's sum with its offset is in float32."""
    with np.errstate(all="ignore"):
        rstd = 1 / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps)
        factor = 1 if weight is None else np.float32(weight) + np.float32(weight_offset)
        return x * rstd * factor, rstd


class RmsNorm:
    """
    One call with seeded inputs. `weight` is a dtype, "same" or None. `memory` is "memfd", "device"
    or "vmm". `views` gives operands other strides, offsets or sizes: {"x": {"offset": 1}}. With
    `magic`, x begins with MAGIC.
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
    ):
        self.client, self.eps = client, eps
        self.weight_offset, self.round_before_weight = weight_offset, round_before_weight
        allocate = getattr(client, f"{memory}_buffer")

        def tensor(name, dtype, sizes):
            return Tensor(allocate, name, dtype, **{"sizes": sizes, **(views or {}).get(name, {})})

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
        self.y = tensor("y", out_dtype or dtype, sizes)
        self.rstd = tensor("rstd", "f32", sizes[:-1] or (1,)) if rstd else None
        self.inputs = [tensor for tensor in (self.x, self.weight) if tensor]
        self.outputs = [tensor for tensor in (self.y, self.rstd) if tensor]

    def plant_magic(self):
        values = self.x.values()
        values.flat[0] = MAGIC
        self.x.store(values)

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
            tensor.clear()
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
        weight = self.weight and self.weight.values()
        y, rstd = exact(self.x.values(), weight, self.eps, self.weight_offset)
        bound = 2 * TOLERANCE[self.x.dtype] if self.round_before_weight else TOLERANCE[self.y.dtype]
        assert_close(self.y.values(), y, bound, "y")
        if self.rstd:
            assert_close(self.rstd.values().reshape(rstd.shape), rstd, TOLERANCE["f32"], "rstd")
        assert all(tensor.untouched() for tensor in self.inputs), "an input changed"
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
